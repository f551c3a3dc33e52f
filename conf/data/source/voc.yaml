name: voc
root: ???
images: null              # JPEGImages
annotations: null         # Annotations
classes: null
color: rgb
