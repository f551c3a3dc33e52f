"""All that the package knows of albumentations, torchvision, timm and Kornia.

The rest of the package asks through this folder's modules, and never through its subfolders. `interface.py` gives a
step's traits, its library's call and its rule.
"""
