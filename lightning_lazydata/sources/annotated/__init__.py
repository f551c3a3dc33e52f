"""Sources of images with annotated objects: boxes, and their masks and keypoints."""
