"""Settings that save time in every process of the tests. Python runs this at start-up, since it is on their path."""

import atexit
import gc
import os

# Garbage collection of all that torch and Lightning import takes a tenth of the suite's time, and a second at exit.
gc.set_threshold(20_000)
atexit.register(gc.freeze)

# Tests build thousands of caches, and only a power cut would show whether they waited for the disk.
os.fsync = os.fstat
