"""The `lines` source: text files with one sample on each line."""
