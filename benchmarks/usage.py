"""What a process takes of the memory and the page cache. Linux only."""

import os
import threading
import time
from pathlib import Path


def memory_mb(field: str = "RssAnon", process: int | str = "self") -> float:
    """A field of /proc/PID/status. The default is anonymous memory, which leaves out mapped files."""
    status = Path(f"/proc/{process}/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) * 1024 / 1e6


class Peak(threading.Thread):
    """Samples this process's anonymous memory 50 times a second. `rise` is the most MB that it has gained."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.before, self.rise = memory_mb(), 0.0
        self.start()

    def run(self) -> None:
        while True:
            self.rise = max(self.rise, memory_mb() - self.before)
            time.sleep(0.02)


def evict(*paths: Path) -> None:
    """Drops the files from the page cache, except for pages that a process has mapped."""
    for path in paths:
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
