name: table
root: ???                 # a CSV, TSV, JSON, JSONL or Parquet file, Parquet shards, or `path label` lines
image: null               # a column, or a template such as "images/{id}.jpg"; or a list of them
mask: null                # a column or a template
target: null              # likewise, for a map: a clean or larger image, or depth
boxes: null               # for a row for each object: four columns, or one
rle: null                 # or a column of run lengths
text: null                # a column
features: []              # columns of numbers or categories
label: null               # a column, a list of columns, or {species: class, price: regression}
key: null                 # the image's path, or else the row's place from 0
group: null
split: null               # a column whose values are all split names; false for none
extra: []
columns: []               # the names of all columns, for a file with no header
categorical: []           # features whose numbers are really categories
standardize: false
missing: mean             # for a missing number: mean, keep (NaN) or a number
label_type: auto          # class or regression
label_separator: null     # what stands between several classes in one cell
flag_values: null         # for several label columns, such as {blank: 0, -1: 1}
mask_values: null
ignore_index: null
overlap: null             # where the classes of masks overlap: planes or last
box_format: null          # xyxy, xywh, cxcywh or cxcywha
unit: auto                # of coordinates: pixels, or fractions or percent of the image
rle_order: columns        # or rows
rle_start: 1              # 0, or previous
image_size: null          # the columns of each image's width and height; false for none
drawn_on: auto            # upright or stored, for photos with an EXIF orientation
classes: null
color: rgb
target_color: null        # by default, color for a colour photo and unchanged for any other map
target_kind: map          # depth or flow
bands: null               # which channels to take, from 0, such as [3, 2, 1]
extensions: null          # the files to list, such as [.dcm]
loader: null              # {_target_: a.function}, which reads the file at a path
mask_loader: null
encoding: utf-8
