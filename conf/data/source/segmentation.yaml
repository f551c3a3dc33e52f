name: segmentation
root: ???
images: null              # images/{split}, {split}/images or images
masks: null               # the same, with masks for images
image_suffix: ""
mask_suffix: ""
mask_values: null         # values or colours to classes, such as {255: 1}
ignore_index: null
classes: null
color: rgb
