name: coco
root: ???
images: null              # {split}, images/{split} or images
annotations: null         # annotations/instances_{split}.json
lists: null               # files that list the splits, such as "{split}.txt"
masks: false              # also read each box's polygons or RLE
classes: null
color: rgb
bands: null               # which channels to take, from 0, such as [3, 2, 1]
extensions: null          # the files to list, such as [.dcm]
loader: null              # {_target_: a.function}, which reads the file at a path
