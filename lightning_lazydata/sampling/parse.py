"""Parses the `sampler` argument, and refuses the arguments that contradict it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.system import CloudPickleMixin

WHERE = "data.sampler"


class SamplerOptions(Protocol):
    """The other arguments of `LazyDataModule` that shape the order."""

    shuffle: bool | str
    drop_last: bool
    balance: str | None
    samples_per_epoch: int | None
    group_by_length: bool


@dataclass(frozen=True)
class Repeated:
    """Repeated augmentation: each sample that is drawn comes `times` times in a row."""

    times: int = 3

    def __post_init__(self) -> None:
        config.whole_number(self.times, f"{WHERE}.times")


@dataclass(frozen=True)
class PK:
    """P x K batches: each has `per_class` samples of each of its classes."""

    per_class: int = 4

    def __post_init__(self) -> None:
        config.whole_number(self.per_class, f"{WHERE}.per_class")


class Custom(CloudPickleMixin):
    """The user's function, which returns an epoch's order as positions in `labels`."""

    def __init__(self, function: Callable[[Array, int, np.random.Generator], Any]) -> None:
        self.function = function


SamplerChoice = Repeated | PK | Custom | None
SAMPLERS: dict[str, Callable[..., Repeated | PK]] = {"repeated": Repeated, "pk": PK}


def parse_sampler(spec: Any, options: SamplerOptions) -> SamplerChoice:
    if spec is None:
        return None
    choice: SamplerChoice
    if isinstance(spec, str) or (isinstance(spec, dict) and "_target_" not in spec):
        choice = config.build(spec, SAMPLERS, Repeated | PK, WHERE)
    elif isinstance(spec, dict) or callable(spec):
        choice = Custom(config.function(spec, WHERE))
    else:
        raise ConfigError(
            f"{WHERE} cannot be a {type(spec).__name__}, since a run could not resume from it. Give repeated, pk, or "
            "a function (labels, epoch, rng) that returns an epoch's positions in labels."
        )
    if isinstance(choice, Repeated):
        return choice
    decided = {
        "balance": options.balance,
        "group_by_length": options.group_by_length,
        # Beside a sampler of their own, users of DataLoader are used to writing shuffle=False.
        "shuffle": options.shuffle == "shards" or (isinstance(choice, PK) and not options.shuffle),
        "samples_per_epoch": isinstance(choice, Custom) and options.samples_per_epoch,
    }
    for name in (name for name, given in decided.items() if given):
        raise contradiction(choice, f"data.{name}={getattr(options, name)}")
    return choice


def contradiction(choice: PK | Custom, what: str) -> ConfigError:
    if isinstance(choice, PK):
        why = f"{WHERE}=pk draws every class equally often, at random, and chooses each batch"
    else:
        why = f"The function in {WHERE} decides the whole order"
    return ConfigError(f"{why}, so it does not go with {what}. Leave one of them out.")
