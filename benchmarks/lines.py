"""The lines source on a generated file: indexing, reading and memory, then both shuffles on a cold page cache.

Lines are `label<TAB>text`, 100 bytes on average, sorted by class. Linux only. 40 million lines take 5 GB of disk.
"""

import argparse
import itertools
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from usage import Peak, evict, memory_mb

CLASSES = 100


def write_lines(path: Path, count: int) -> Path:
    """Writes the synthetic file, unless an earlier run finished it. Each line ends in numbers, so none is a copy."""
    if not path.exists():
        random, each = np.random.default_rng(0), count // CLASSES
        letters = random.choice(np.frombuffer(b"etaoin shrdlu ", np.uint8), 1 << 20).tobytes()
        places = random.integers((0, 30), (len(letters) - 200, 141), (min(each, 10_000), 2)).tolist()
        texts = [letters[start : start + size] for start, size in places]
        with open(draft := path.with_suffix(".draft"), "wb") as file:
            for label in range(CLASSES):
                numbered = zip(range(each), itertools.cycle(texts))
                file.writelines(b"c%02d\t%b %d.%d\n" % (label, text, label, number) for number, text in numbered)
            os.fsync(file.fileno())
        draft.rename(path)
    return path


def warm(path: Path) -> None:
    with open(path, "rb", buffering=0) as file:
        while file.read(1 << 20):
            pass


def read(loader: Any, seconds: float) -> tuple[float, float]:
    """Lines a second from the first batch on, and the mean number of classes in a batch."""
    batches, lines, labels = iter(loader), 0, []
    next(batches)
    started = time.perf_counter()
    for number, batch in enumerate(batches):
        batch_labels = batch.get("label", batch.get("labels"))
        lines += len(batch_labels)
        if number % 64 == 0:
            labels.append(len(set(batch_labels.tolist())))
        if time.perf_counter() - started > seconds:
            break
    return lines / (time.perf_counter() - started), float(np.mean(labels))


def measure(path: Path, cache: Path, options: argparse.Namespace, cold: bool) -> None:
    multiprocessing.set_start_method("fork", force=True)
    from lightning_lazydata import LazyDataModule
    from lightning_lazydata.sources import Lines

    def loader(batch_size: int, shuffle: bool | str = True) -> Any:
        settings = {"batch_size": batch_size, "shuffle": shuffle, "num_workers": options.workers}
        return LazyDataModule(Lines(path), cache_dir=cache, **settings).train_dataloader()

    def timed(work: Any) -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    def index(folder: Path) -> float:
        return size / timed(Lines(path).keeping_files_in(folder / "sources").scan)

    size, imports, peak = path.stat().st_size / 1e6, memory_mb(), Peak()
    warm(path)
    print(f"\n{size:,.0f} MB; imports take {imports:.0f} MB of anonymous memory")
    print(f"offset index, from the page cache: {index(cache):,.0f} MB/s")
    print(f"first loader, with the split: {timed(lambda: loader(64)):.1f} s; later: {timed(lambda: loader(64)):.1f} s")
    workers = 0.0
    for batch_size in options.batch_sizes:
        speed, _ = read(running := loader(batch_size), options.seconds)
        workers = max([workers, *(memory_mb(process=worker.pid) for worker in multiprocessing.active_children())])
        print(f"global shuffle, from the page cache, batches of {batch_size}: {speed:,.0f} lines/s")
        del running
    print(f"anonymous MB beyond imports: main at its peak {peak.rise:.0f}, a worker {workers - imports:.0f}")
    for shuffle in (True, "shards") if cold else ():
        running = loader(batch_size := options.batch_sizes[-1], shuffle)
        evict(path, *cache.glob("sources/*.kept"))
        speed, variety = read(running, options.seconds)
        print(
            f"cold, shuffle={shuffle}: {speed:,.0f} lines/s, {variety:.1f} of {CLASSES} classes in {batch_size} lines"
        )
        del running
    if cold:
        evict(path)
        print(f"offset index, cold: {index(cache / 'cold'):,.0f} MB/s", flush=True)


def tokens(path: Path, cache: Path, options: argparse.Namespace) -> None:
    multiprocessing.set_start_method("fork", force=True)
    from lightning_lazydata import LazyDataModule, Pipeline, Tokenize
    from lightning_lazydata.sources import Lines

    step = Tokenize(options.tokenizer)
    print(f"\n{options.token_lines:,} lines through {options.tokenizer} ({step.vocab_size:,} tokens)")
    peak = Peak()
    for storage in ("memmap", "none"):
        settings = {"storage": storage, "batch_size": options.batch_sizes[-1], "num_workers": options.workers}
        started = time.perf_counter()
        dm = LazyDataModule(Lines(path), pipeline=Pipeline(fixed=[step]), cache_dir=cache, **settings)
        loader = dm.train_dataloader()
        if storage != "none":
            each = peak.rise * 1e6 / options.token_lines
            print(f"build: {time.perf_counter() - started:.0f} s, and {each:.0f} bytes of anonymous memory a line")
        print(f"storage={storage}: {read(loader, options.seconds)[0]:,.0f} lines/s", flush=True)
        del loader


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=40_000_000)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[64, 256])
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=6, help="how long each loader is read")
    parser.add_argument("--keep", type=Path, help="a folder in which the files stay for the next run")
    parser.add_argument("--tokenizer", help="also measures cached and live tokens, with this Hub tokenizer")
    parser.add_argument("--token-lines", type=int, default=400_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.keep) as scratch:
        paths = {
            n: write_lines(Path(options.keep or scratch, f"{n}.tsv"), n) for n in (options.lines // 10, options.lines)
        }
        for count, path in paths.items():
            # A new process for each, so that neither inherits the other's memory.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                fresh.submit(measure, path, Path(scratch, str(count)), options, count == options.lines).result()
        if options.tokenizer:
            path = write_lines(Path(scratch, "tokens.tsv"), options.token_lines)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                fresh.submit(tokens, path, Path(scratch, "tokens"), options).result()


if __name__ == "__main__":
    main()
