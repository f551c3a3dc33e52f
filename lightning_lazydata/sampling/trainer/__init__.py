"""What a DataModule does to its Trainer: exact resume and exact metrics. This relies on Lightning's private parts."""
