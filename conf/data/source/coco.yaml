name: coco
root: ???
images: null              # {split}, images/{split} or images
annotations: null         # annotations/instances_{split}.json
classes: null
color: rgb
