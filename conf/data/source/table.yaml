name: table
root: ???                 # a CSV, TSV, JSONL or Parquet file, or a list of `path label` lines
image: null               # a column, or a template such as "images/{id}.jpg"
mask: null                # likewise
label: null               # a column, or a list of columns
key: null                 # the image's path
group: null
split: null
extra: []
label_type: auto          # class or regression
label_separator: null     # what stands between several classes in one cell
mask_values: null
ignore_index: null
classes: null
color: rgb
encoding: utf-8
