name: table
root: ???                 # a CSV, TSV, JSON, JSONL or Parquet file, Parquet shards, or `path label` lines
image: null               # a column, or a template such as "images/{id}.jpg"; or a list of them
mask: null                # a column or a template
target: null              # likewise, for a map: a clean or larger image, or depth
text: null                # a column
features: []              # columns of numbers or categories
label: null               # a column, a list of columns, or {species: class, price: regression}
key: null                 # the image's path, or else the row's place from 0
group: null
split: null               # a column whose values are all split names; false for none
extra: []
categorical: []           # features whose numbers are really categories
standardize: false
missing: mean             # for a missing number: mean, keep (NaN) or a number
label_type: auto          # class or regression
label_separator: null     # what stands between several classes in one cell
flag_values: null         # for several label columns, such as {blank: 0, -1: 1}
mask_values: null
ignore_index: null
classes: null
color: rgb
target_color: null        # by default, color for a colour photo and unchanged for any other map
bands: null               # which channels to take, from 0, such as [3, 2, 1]
extensions: null          # the files to list, such as [.dcm]
loader: null              # {_target_: a.function}, which reads the file at a path
mask_loader: null
encoding: utf-8
