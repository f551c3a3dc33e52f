"""torchvision: the traits of its transforms, the call that runs one, and the rules that stand in for it.

timm's transforms and Hugging Face's image processors are called in the same way. Neither library is imported.
"""
