"""Times loaders against each other. Each has its own process, and they alternate, so all see the same machine load."""

import argparse
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
from PIL import Image
from tables import Table

MakeLoader = Callable[[], Iterable[Any]]
Check = Callable[[Iterable[Any]], None]

os.environ["NO_ALBUMENTATIONS_UPDATE"] = os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
# Loaders are forked from one process that has done the imports, so no figure includes them.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["albumentations", "torchvision", "lightning_lazydata.datamodule"])


@dataclass
class Result:
    """One loader's measurements. For each turn: samples a second, and CPU microseconds a sample over all processes."""

    rates: list[float] = field(default_factory=list)
    cpu: list[float] = field(default_factory=list)
    #: Seconds from making the loader to its first batch.
    first_batch: float = 0
    #: Bytes of anonymous and shared memory that the machine had gained after two epochs.
    memory: int = 0

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)


def rates_table(results: Mapping[str, Result]) -> Table:
    """A row for each loader. The first is ours, and each lead is its rate over the row's."""
    ours = next(iter(results.values()))
    return [
        {
            "Loader": name,
            "Samples a second": round(result.rate),
            "Range": f"{min(result.rates):,.0f}-{max(result.rates):,.0f}",
            "Our lead": ours.rate / result.rate,
            "CPU µs a sample": round(statistics.median(result.cpu)),
            "First batch, s": result.first_batch,
            "Memory, MB": round(result.memory / 1e6),
        }
        for name, result in results.items()
    ]


def arguments(description: str | None, *, workers: bool = False) -> argparse.ArgumentParser:
    """The options that benchmarks share. `workers` adds those of `take_turns`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--turns", type=int, default=3, help="each figure is the median of this many")
    parser.add_argument("--json", type=Path, help="also write the tables here")
    if workers:
        parser.add_argument("--workers", type=int, default=2)
        parser.add_argument("--seconds", type=float, default=1.5, help="the least length of a turn")
    return parser


def add_photo_arguments(parser: argparse.ArgumentParser, count: int) -> None:
    """The options of `repeat_photos`."""
    parser.add_argument("folder", type=Path, help="any folder with JPEG photos below it")
    parser.add_argument("--count", type=int, default=count, help="photos are repeated up to this many")
    parser.add_argument("--width", type=int, help="use only photos of this width")


def repeat_photos(folder: Path, target: Path, count: int, width: int | None) -> Path:
    """Copies photos into class folders, `count` in all. Each gets unique last bytes, or the cache would deduplicate."""

    def suits(path: Path) -> bool:
        with Image.open(path) as image:
            return width in (None, image.width)

    photos = [path for path in sorted(folder.rglob("*")) if path.suffix.lower() in (".jpg", ".jpeg") and suits(path)]
    if not photos:
        raise SystemExit(f"{folder} has no JPEG photos" + (f" that are {width} pixels wide" if width else ""))
    for number in range(count):
        copy = target / f"class{number % 10}" / f"{number:07d}.jpg"
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(photos[number % len(photos)].read_bytes() + b"%d" % number)
    return target


def _cpu_seconds() -> float:
    process = psutil.Process()
    return sum(sum(member.cpu_times()[:4]) for member in (process, *process.children(recursive=True)))


def _memory_in_use() -> int:
    """The machine's anonymous and shared bytes, so pages that processes share count once. Not the page cache."""
    lines = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    return 1024 * (int(lines["AnonPages:"]) + int(lines["Shmem:"]))


def _serve(make: MakeLoader, pipe: Connection, seconds: float, check: Check | None) -> None:
    multiprocessing.set_start_method(pipe.recv(), force=True)
    memory, started = _memory_in_use(), time.perf_counter()
    loader = make()
    arrivals = [time.perf_counter() for _ in loader]

    def one_epoch() -> int:
        return sum(len(batch[0]) for batch in loader)

    one_epoch()
    memory = _memory_in_use() - memory
    if check:
        check(loader)
    pipe.send((arrivals[0] - started, memory))
    while pipe.recv():
        # An untimed epoch first, so that batches prefetched between turns are not counted as free.
        one_epoch()
        images, cpu, started = 0, _cpu_seconds(), time.perf_counter()
        while (wall := time.perf_counter() - started) < seconds:
            images += one_epoch()
        pipe.send((images / wall, (_cpu_seconds() - cpu) / images * 1e6))


def take_turns(
    loaders: Mapping[str, MakeLoader | list[MakeLoader]],
    turns: int,
    seconds: float,
    checks: Mapping[str, Check],
) -> dict[str, Result]:
    """Times whole warm epochs, for at least `seconds` a turn. Loaders in a list run at once, and their rates add up."""
    results = {name: Result() for name in loaders}
    pipes: dict[str, list[Connection]] = {name: [] for name in loaders}
    processes = []
    try:
        for name, makers in loaders.items():
            for make in makers if isinstance(makers, list) else [makers]:
                parent_end, child_end = CONTEXT.Pipe()
                processes.append(CONTEXT.Process(target=_serve, args=(make, child_end, seconds, checks.get(name))))
                processes[-1].start()
                child_end.close()
                pipes[name].append(parent_end)
                parent_end.send(multiprocessing.get_start_method())
                results[name].first_batch, memory = parent_end.recv()
                results[name].memory += memory
        for _ in range(turns):
            for name, loader_pipes in pipes.items():
                # Lets the previous loader's workers finish prefetching.
                time.sleep(0.3)
                for pipe in loader_pipes:
                    pipe.send(True)
                rates, cpu = zip(*(pipe.recv() for pipe in loader_pipes), strict=True)
                results[name].rates.append(sum(rates))
                results[name].cpu.append(statistics.mean(cpu))
    except EOFError:
        raise SystemExit(f"{name} failed, as shown above") from None
    finally:
        for process in filter(lambda process: process.is_alive(), processes):
            family = [*psutil.Process(process.pid).children(recursive=True), psutil.Process(process.pid)]
            for member in family:
                member.kill()
            # Otherwise their memory would be freed while the next loader's is measured.
            psutil.wait_procs(family, timeout=1)
    return results
