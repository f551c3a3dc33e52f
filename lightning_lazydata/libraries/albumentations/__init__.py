"""albumentations: the traits of its transforms, the call that runs one, and the rules that stand in for it."""
