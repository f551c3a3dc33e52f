"""Shows how far a long job has come: a bar on a terminal or in a notebook, and a line a minute in a log."""

import contextlib
import time
from collections.abc import Callable, Iterator

from tqdm.auto import tqdm

from lightning_lazydata.errors import log

#: The time between two lines of progress in a log.
LINE_EVERY_S = 60.0


@contextlib.contextmanager
def progress(doing: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives the function to call with each count of finished samples."""
    done, started = 0, time.monotonic()
    last_line = started
    with tqdm(total=total, desc=doing, unit="sample", delay=0.5, leave=False, smoothing=0.05, disable=None) as bar:

        def advance(count: int) -> None:
            nonlocal done, last_line
            done += count
            bar.update(count)
            if bar.disable and done < total and (now := time.monotonic()) - last_line >= LINE_EVERY_S:
                left = tqdm.format_interval((now - started) * (total - done) / done)
                log.info("%s: %s of %s samples, about %s left", doing, f"{done:,}", f"{total:,}", left)
                last_line = now

        yield advance
