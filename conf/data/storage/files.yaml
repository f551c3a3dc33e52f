name: files
