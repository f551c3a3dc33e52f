"""Reads a task's samples ahead of their decoding, so that a build's CPUs do not wait for the disk."""

from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor

from lightning_lazydata.cache.maker import Maker
from lightning_lazydata.errors import UnreadableError
from lightning_lazydata.index import Index
from lightning_lazydata.sample import Sample, size_of

# Enough work to outlast the time that the disk spends on a finished shard.
_MOST_SAMPLES, _MOST_BYTES = 64, 16 << 20


def read_ahead(maker: Maker, index: Index) -> Generator[Sample | UnreadableError, None, None]:
    """Each row as the source reads it, or why it cannot. Only a source that allows threads is read ahead."""

    def read_row(row: int) -> Sample | UnreadableError:
        try:
            return maker.read(index.row(row))
        except UnreadableError as error:
            return error

    def read_chunk(first: int, count: int) -> list[Sample | UnreadableError]:
        read, size = [], 0
        for row in range(first, min(first + count, len(index))):
            read.append(sample := read_row(row))
            if isinstance(sample, dict) and (size := size + size_of(sample)) >= _MOST_BYTES:
                break
        return read

    if not maker.source.thread_safe:
        yield from map(read_row, range(len(index)))
        return
    # The lots start small, since nothing hides the wait for the first.
    with ThreadPoolExecutor(1) as reader:
        done, coming = 0, reader.submit(read_chunk, 0, 2)
        while chunk := coming.result():
            done += len(chunk)
            coming = reader.submit(read_chunk, done, min(4 * len(chunk), _MOST_SAMPLES))
            yield from chunk
