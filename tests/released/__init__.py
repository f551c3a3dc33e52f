"""What commit 1fc729a, the first release, gave and stored. Later versions must give the same, and reuse it all.

Nothing in `data/` or `recorded/` may be edited or written anew to make a test pass: users have such files. The code
here uses only public names and the command, so no rebuild of the package has a reason to change it either.
"""
