"""Reads a build task's samples in a thread while earlier ones are decoded, so that no CPU waits for the disk."""

import functools
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor

from lightning_lazydata.cache.opened_files import Versions
from lightning_lazydata.cache.preprocess import Preprocessor
from lightning_lazydata.errors import UnreadableError
from lightning_lazydata.fields.sample import Sample, size_of
from lightning_lazydata.index.index import Index

#: A chunk's limits: enough to keep decoding while the disk is busy writing a finished shard.
CHUNK_SAMPLES, CHUNK_BYTES = 64, 16 << 20


def read_ahead(
    preprocessor: Preprocessor, index: Index, opened: dict[int, Versions]
) -> Generator[Sample | UnreadableError, None, None]:
    """Yields each row's undecoded sample in order, or its error. A thread is used only if the source allows it.

    `opened` gets the rows for which the user's code opened files.
    """
    read_row = functools.partial(preprocessor.read_or_error, index, opened=opened)

    def read_chunk(first: int, count: int) -> list[Sample | UnreadableError]:
        read, size = [], 0
        for row in range(first, min(first + count, len(index))):
            read.append(sample := read_row(row))
            if isinstance(sample, dict) and (size := size + size_of(sample)) >= CHUNK_BYTES:
                break
        return read

    if not preprocessor.source.thread_safe:
        yield from map(read_row, range(len(index)))
        return
    # Chunks start small, since there is nothing to decode until the first has been read.
    with ThreadPoolExecutor(1) as reader:
        done, coming = 0, reader.submit(read_chunk, 0, 2)
        while chunk := coming.result():
            done += len(chunk)
            coming = reader.submit(read_chunk, done, min(4 * len(chunk), CHUNK_SAMPLES))
            yield from chunk
