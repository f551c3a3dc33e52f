name: table
root: ???                 # a CSV, TSV, JSONL or Parquet file, or a list of `path label` lines
image: null               # a column, or a template such as "images/{id}.jpg"
mask: null                # likewise
text: null                # a column
features: []              # columns of numbers or categories
label: null               # a column, or a list of columns
key: null                 # the image's path, or else the row's place from 0
group: null
split: null
extra: []
categorical: []           # features whose numbers are really categories
standardize: false
missing: mean             # for a missing number: mean, keep (NaN) or a number
label_type: auto          # class or regression
label_separator: null     # what stands between several classes in one cell
mask_values: null
ignore_index: null
classes: null
color: rgb
encoding: utf-8
