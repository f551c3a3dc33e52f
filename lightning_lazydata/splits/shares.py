"""Turns the shares of `split` into choices from a pool, whether that is held in memory or gone through in blocks."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Protocol, TypeVar

from lightning_lazydata.errors import ConfigError, warn
from lightning_lazydata.sample import Array
from lightning_lazydata.splits.names import HELD_OUT_SPLITS
from lightning_lazydata.splits.spec import AUTO, HELD_OUT, TOLERANCE, Share, SplitSpec, check_fractions

C = TypeVar("C")
# Each names a line: a random order of the units. Its negative is the same line from the other end.
_HOLD_OUT, _FOLDS, _SUBSET = 1, 2, 3


class Pool(Protocol[C]):
    """Units, which are samples or groups, and choices of them. `draw.Units` says what each method gives."""

    @property
    def everything(self) -> C: ...
    def size(self, choice: C) -> int: ...
    def count(self, choice: C) -> int: ...
    def without(self, free: C, chosen: C) -> C: ...
    def where(self, free: C, line: int, test: Callable[[Array], Array]) -> C: ...
    def nested(self, target: int, free: C, line: int) -> C: ...
    def exact(
        self, target: int, free: C, line: int, among: C | None = None, spare: bool = True, leave: int = 0
    ) -> C: ...
    def row_blocks(self, chosen: Mapping[str, C]) -> Iterator[tuple[str, Array]]: ...


def settled(spec: SplitSpec, from_source: tuple[str, ...], pool: int) -> dict[str, Share]:
    """The shares with `auto` settled, and 0 for those that the source or the folds decide."""
    if spec.folds and "val" in from_source:
        raise ConfigError(
            "data.split.folds is set, but the source has its own val. Unset it, or give only the training data."
        )
    shares = dict(spec.shares)
    for name in HELD_OUT_SPLITS:
        if name in from_source and shares[name] != AUTO:
            warn(f"data.split.{name}={shares[name]!r} is not used, because the source has its own {name} split.")
        if name in from_source:
            shares[name] = 0
        elif shares[name] == AUTO:
            carved = not spec.folds and pool >= 3 and (name == "val" or not from_source)
            shares[name] = HELD_OUT if carved else 0
    check_fractions(shares, [name for name, share in spec.shares.items() if share == AUTO])
    return shares | {"train": 1.0} if shares["train"] == AUTO else shares


def check_asked_for(spec: SplitSpec, found: Collection[str], from_source: tuple[str, ...]) -> None:
    for name, share in {**spec.shares, "folds": spec.folds}.items():
        split = "val" if name == "folds" else name
        if share and share != AUTO and split not in found and split not in from_source:
            cause = (
                "the source has no train split" if from_source and "train" not in from_source else "the rest take all"
            )
            raise ConfigError(f"data.split.{name} finds no samples to take, because {cause}. Leave it out.")


def drawn(pool: Pool[C], shares: dict[str, Share], spec: SplitSpec, kind: str = "samples") -> dict[str, C]:
    """Each split that fractions, counts and folds ask for. `kind` is what the units are."""
    free = everything = pool.everything
    total = pool.size(everything)
    chosen: dict[str, C] = {}

    def count(share: float) -> int:
        return share if isinstance(share, int) else max(1, round(share * total))

    def below(free: C, line: int, share: float, scale: float = 1.0) -> C:
        return pool.where(free, line, lambda turns: turns * scale < share)

    # The part of the pool that is not held out, as it was asked for: rounding and groups make the real one differ.
    left = 1.0
    # Test is taken from one end of the line and val from the other, so that neither moves when the other grows.
    for name, line in (("test", _HOLD_OUT), ("val", -_HOLD_OUT)):
        if isinstance(share := shares[name], int | float) and share:
            _check_count(name, share, pool.size(free))
            left -= share / total if isinstance(share, int) else share
            target = count(share) if left > TOLERANCE else total
            chosen[name] = below(free, line, share) if spec.stable else pool.exact(target, free, line, everything)
            free = pool.without(free, chosen[name])
    if spec.folds:
        chosen["val"] = _fold(pool, free, spec.folds, spec)
        free, left = pool.without(free, chosen["val"]), left * (1 - 1 / spec.folds)
    share = shares["train"]
    if isinstance(share, float) and left + TOLERANCE < share < 1:
        raise ConfigError(
            f"data.split.train={share:g} is more than the {left:.3g} that val and test leave. "
            "Lower it, or give 1.0 for all that is left."
        )
    if share and (isinstance(share, int) or (isinstance(share, float) and share < left - TOLERANCE)):
        _check_count("train", share, pool.size(free))
        free = below(free, _SUBSET, share, left) if spec.stable else pool.nested(count(share), free, _SUBSET)
    everything_held_out = any(isinstance(part, float) and part == 1 for name, part in shares.items() if name != "train")
    if share and not everything_held_out:
        chosen["train"] = free
    for name, choice in chosen.items():
        if not pool.count(choice):
            raise ConfigError(
                f"data.split leaves {name} empty, with {pool.count(everything):,} {kind} to share. "
                f"Change the shares, or set data.split.{name}=0 to do without it."
            )
    return chosen


def _check_count(name: str, share: float, available: int) -> None:
    if isinstance(share, int) and share > available:
        raise ConfigError(f"data.split.{name}={share} asks for more than the {available:,} samples left. Lower it.")


def _fold(pool: Pool[C], free: C, folds: int, spec: SplitSpec) -> C:
    if spec.stable:
        return pool.where(free, _FOLDS, lambda turns: (turns * folds).astype(int) == spec.fold)
    if pool.count(free) < folds:
        raise ConfigError(f"data.split.folds={folds} is more than the {pool.count(free)} samples or groups. Lower it.")
    for fold in range(spec.fold + 1):
        chosen = pool.exact(round(pool.size(free) / (folds - fold)), free, _FOLDS, spare=False, leave=folds - fold - 1)
        free = pool.without(free, chosen)
    return chosen
