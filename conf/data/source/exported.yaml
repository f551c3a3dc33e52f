name: exported
root: ???                 # what dm.export was given: a folder, or a URL such as s3://bucket/flowers
classes: null
cache_gb: null            # for shards from a URL; half of the disk's free space
