name: yolo
root: ???
images: null              # what the YAML file says, else images/{split}
annotations: null         # labels in place of images
lists: null               # files that list the splits, such as "{split}.txt"
line_format: auto         # box or polygon
masks: false              # also read each polygon as a mask
classes: null
color: rgb
bands: null               # which channels to take, from 0, such as [3, 2, 1]
extensions: null          # the files to list, such as [.dcm]
loader: null              # {_target_: a.function}, which reads the file at a path
