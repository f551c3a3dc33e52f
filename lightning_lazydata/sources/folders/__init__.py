"""Sources of image files in folders, and the listing of files that other sources share."""
