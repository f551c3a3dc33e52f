name: arrays
root: null                # an HDF5 or npz file, or a folder of npy files
image: null               # each field: an array's name in that file, or an npy file
mask: null
target: null              # a map: a clean or larger image, or depth
features: null
label: null
group: null
extra: null               # {field: array}
classes: null
channels: auto            # first or last, where the shape does not tell
ignore_index: null        # the id of a mask's pixels that have no class
