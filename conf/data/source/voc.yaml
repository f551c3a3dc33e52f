name: voc
root: ???
images: null              # JPEGImages
annotations: null         # Annotations
lists: null               # files that list the splits, such as "{split}.txt"
masks: false              # VOC's XML has none
overlap: null             # for a mask of classes, so not for VOC
ignore_index: null        # likewise
unit: auto                # of coordinates: pixels, or fractions or percent of the image
drawn_on: auto            # upright or stored, for photos with an EXIF orientation
classes: null
color: rgb
bands: null               # which channels to take, from 0, such as [3, 2, 1]
extensions: null          # the files to list, such as [.dcm]
loader: null              # {_target_: a.function}, which reads the file at a path
