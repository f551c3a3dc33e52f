name: labelme
root: ???
images: null              # images/{split}, {split}/images, {split} or .
annotations: null         # the JSON files' folder, if it is not that of the images
lists: null               # files that list the splits, such as "{split}.txt"
masks: false              # true for each box's mask; classes for one mask of all shapes
overlap: null             # planes, for a plane for each class; needs masks: classes
ignore_index: null        # likewise, the id of pixels with no class
unit: auto                # of coordinates: pixels, or fractions or percent of the image
drawn_on: auto            # upright or stored, for photos with an EXIF orientation
classes: null
color: rgb
bands: null               # which channels to take, from 0, such as [3, 2, 1]
extensions: null          # the files to list, such as [.dcm]
loader: null              # {_target_: a.function}, which reads the file at a path
