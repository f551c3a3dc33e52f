name: dataset
dataset: ???              # {_target_: torchvision.datasets.CIFAR10, root: data, download: true}
version: null             # without one, every item is read at each start, to see what has changed
fields: null              # {field: key or position in an item}
classes: null
color: unchanged
channels: auto
ignore_index: null        # the id of a mask's pixels that have no class
