name: hdf5
compression: null    # gzip or lzf
