"""`lazydata tune`: times each step of loading, and finds faster settings."""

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

    # Treat SIGTERM as Ctrl-C, so that the trial cache is removed when a scheduler or `timeout` ends the run.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return tune(dm.module_state.settings, args.seconds, data.keys())
    finally:
        signal.signal(signal.SIGTERM, before)
