"""Adapters for the augmentation libraries, albumentations and torchvision."""
