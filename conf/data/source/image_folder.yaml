name: image_folder
root: ???
classes: null
color: rgb
