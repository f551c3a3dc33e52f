"""Python runs this at the start of each process that the tests start, since conftest.py puts it on their path.

Garbage collection of all that torch and Lightning import takes a tenth of the suite's time, and a second of each exit.
"""

import atexit
import gc

gc.set_threshold(20_000)
atexit.register(gc.freeze)
