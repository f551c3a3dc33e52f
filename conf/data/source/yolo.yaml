name: yolo
root: ???
images: null              # what the YAML file says, else images/{split}
annotations: null         # labels in place of images
lists: null               # files that list the splits, such as "{split}.txt"
line_format: auto         # box or polygon
masks: false              # true for each polygon as a mask; classes for one mask of them all
overlap: null             # planes, for a plane for each class; needs masks: classes
ignore_index: null        # likewise, the id of pixels with no class
drawn_on: auto            # upright or stored, for photos with an EXIF orientation
classes: null
color: rgb
bands: null               # which channels to take, from 0, such as [3, 2, 1]
extensions: null          # the files to list, such as [.dcm]
loader: null              # {_target_: a.function}, which reads the file at a path
