"""The index: every sample's key, label and group, in packed arrays."""
