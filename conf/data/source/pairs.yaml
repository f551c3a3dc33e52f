name: pairs
root: ???
images: null              # images/{split}, {split}/images or images
targets: null             # the same, with targets for images
image_suffix: ""          # such as x2, to pair 0001x2.png with 0001.png
target_suffix: ""
lists: null               # files that list the splits, such as "{split}.txt"
color: rgb
target_color: null        # by default, color for a colour photo and unchanged for any other target
target_kind: map          # depth or flow
bands: null               # which channels of the image to take, from 0, such as [3, 2, 1]
extensions: null          # the files to list, such as [.dcm]
loader: null              # {_target_: a.function}, which reads the file at a path
target_loader: null
