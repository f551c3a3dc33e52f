name: lmdb
