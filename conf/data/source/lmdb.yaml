name: lmdb
root: ???
image: ???                # each field: a key pattern, such as 'image-{index:09d}'
mask: null
label: null
extra: null               # {field: pattern}
classes: null
color: rgb
bands: null
channels: auto            # of npy values
mask_values: null
ignore_index: null
