name: stream
dataset: ???              # {_target_: my_project.Events, url: ...}, an IterableDataset
version: null             # shown beside its name in the log and in errors
shuffle_buffer: 1000
sharded_by: null          # workers, ranks or both, if the dataset divides itself among them
fields: null              # {field: key or position in an item}
classes: null
color: unchanged
channels: auto
