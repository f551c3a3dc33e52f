"""Times loaders against each other: each in its own process, taking turns, so that all meet the same machine."""

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
from PIL import Image

MakeLoader = Callable[[], Iterable[Any]]


@dataclass
class Result:
    """For each turn, images a second of wall time, and microseconds of CPU time an image over all processes."""

    rates: list[float] = field(default_factory=list)
    cpu: list[float] = field(default_factory=list)

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)

    def __str__(self) -> str:
        spread = f"({min(self.rates):,.0f}-{max(self.rates):,.0f})"
        return f"{self.rate:>9,.0f} images/s {spread:<18} {statistics.median(self.cpu):>7,.0f} us CPU an image"


def photo_arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path, help="any folder with JPEG photos below it")
    parser.add_argument("--count", type=int, default=2560, help="photos are repeated up to this many")
    parser.add_argument("--width", type=int, help="use only photos of this width")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--turns", type=int, default=5)
    return parser


def repeat_photos(folder: Path, target: Path, count: int, width: int | None) -> Path:
    """Class folders with `count` photos. Each copy ends in its own bytes, or the cache would keep only one of them."""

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


def _serve(make: MakeLoader, pipe: Connection, seconds: float) -> None:
    multiprocessing.set_start_method(pipe.recv(), force=True)
    loader = make()

    def one_epoch() -> int:
        return sum(len(batch[0]) for batch in loader)

    pipe.send(one_epoch())
    while pipe.recv():
        # An untimed epoch first, so that batches that were made ahead, between turns, are not counted as free.
        one_epoch()
        images, cpu, started = 0, _cpu_seconds(), time.perf_counter()
        while (wall := time.perf_counter() - started) < seconds:
            images += one_epoch()
        pipe.send((images / wall, (_cpu_seconds() - cpu) / images * 1e6))


def take_turns(contestants: Mapping[str, MakeLoader], turns: int, seconds: float = 2.0) -> dict[str, Result]:
    """Times whole warm epochs, for at least `seconds` a turn. The makers must be picklable."""
    context, pipes, processes = multiprocessing.get_context("spawn"), {}, []
    for name, make in contestants.items():
        pipes[name], theirs = context.Pipe()
        processes.append(context.Process(target=_serve, args=(make, theirs, seconds)))
        processes[-1].start()
        theirs.close()
        pipes[name].send(multiprocessing.get_start_method())
        pipes[name].recv()
    results = {name: Result() for name in contestants}
    for _ in range(turns):
        for name, pipe in pipes.items():
            # Lets the last contestant's workers finish what they are making ahead.
            time.sleep(seconds / 5)
            pipe.send(True)
            rate, cpu = pipe.recv()
            results[name].rates.append(rate)
            results[name].cpu.append(cpu)
    for pipe, process in zip(pipes.values(), processes, strict=True):
        pipe.send(False)
        process.join()
    return results
