name: yolo
root: ???
images: null              # what the YAML file says, else images/{split}
annotations: null         # labels in place of images
classes: null
color: rgb
