"""Sources that pair each image with a file of the same name, such as its mask."""
