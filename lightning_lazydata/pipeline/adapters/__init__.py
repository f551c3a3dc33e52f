"""All that this package knows of each augmentation library."""
