"""What the releases gave and stored. Later versions must give the same, and reuse it all.

The first release is commit 1fc729a. Folders named `second` have what commit ab2bab0 added.

Nothing in `data/` or `recorded/` may be edited or written anew to make a test pass: users have such files. A change
that corrects a wrong batch says so through `corrections.py`. The code here uses only public names and the command, so
no rebuild of the package has a reason to change it either.
"""
