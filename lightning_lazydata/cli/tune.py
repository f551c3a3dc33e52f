import argparse
import math
import signal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seconds", type=seconds, default=45.0, help="how long to measure (default: %(default)g)")


def seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def run(args: argparse.Namespace) -> object:
    from lightning_lazydata.cli import settings

    data = settings.compose(args)
    dm = settings.build(data)

    from lightning_lazydata.tools.tune.tuner import tune

    # Ended by a scheduler or by `timeout`, it still removes its trial cache.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return tune(dm.loader_builder, args.seconds, data.keys())
    finally:
        signal.signal(signal.SIGTERM, before)
