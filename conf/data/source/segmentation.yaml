name: segmentation
root: ???
images: null              # images/{split}, {split}/images or images
masks: null               # the same, with masks for images
image_suffix: ""
mask_suffix: ""
mask_values: null         # values or colours to classes, such as {255: 1}
ignore_index: null
overlap: null             # planes, for masks with a band for each class
missing_masks: error      # empty, if an image with no object has no mask
lists: null               # files that list the splits, such as "{split}.txt"
classes: null
color: rgb
bands: null               # which channels to take, from 0, such as [3, 2, 1]
extensions: null          # the files to list, such as [.dcm]
loader: null              # {_target_: a.function}, which reads the file at a path
mask_loader: null
