name: coco
root: ???
images: null              # {split}, images/{split} or images
annotations: null         # annotations/instances_{split}.json
lists: null               # files that list the splits, such as "{split}.txt"
box_format: null          # xywh, or what the file says
crowds: null              # false if iscrowd is set on single objects
masks: false              # true for each box's polygons or RLE; classes for one mask of them all
overlap: null             # planes, for a plane for each class; needs masks: classes
ignore_index: null        # likewise, the id of pixels with no class
unit: auto                # of coordinates: pixels, or fractions or percent of the image
drawn_on: auto            # upright or stored, for photos with an EXIF orientation
classes: null
color: rgb
bands: null               # which channels to take, from 0, such as [3, 2, 1]
extensions: null          # the files to list, such as [.dcm]
loader: null              # {_target_: a.function}, which reads the file at a path
