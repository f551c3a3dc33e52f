"""`lazydata audit`: finds unreadable samples, copies across splits, and conflicting labels."""
