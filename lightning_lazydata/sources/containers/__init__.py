"""Sources that hold many samples in one file: HDF5, npy, npz, LMDB and tar."""
