"""Sources of images with boxes or masks."""
