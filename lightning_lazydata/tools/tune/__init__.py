"""`lazydata tune`: measures where loading spends its time, and which settings are faster."""
