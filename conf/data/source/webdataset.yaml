name: webdataset
root: ???                 # a tar, a folder of them, or a pattern such as 'train-{000..099}.tar'
image: auto               # each field: a member's extension; auto takes any image
mask: null
label: auto               # cls, if the shards have it
extra: null               # {field: extension}
classes: null
color: rgb
bands: null
channels: auto            # of npy members
mask_values: null
ignore_index: null
