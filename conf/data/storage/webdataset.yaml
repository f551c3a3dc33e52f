name: webdataset
