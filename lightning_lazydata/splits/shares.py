"""Turns the shares of `split` into choices from a pool, whether that is held in memory or gone through in blocks."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Protocol, TypeVar

from lightning_lazydata.errors import ConfigError, warn
from lightning_lazydata.sample import Array
from lightning_lazydata.splits.names import HELD_OUT_SPLITS
from lightning_lazydata.splits.spec import AUTO, DEFAULT_FRACTION, TOLERANCE, Share, SplitSpec, check_fractions

Subset = TypeVar("Subset")
# Each names a salt: a random order of the units. Its negative is the same salt from the other end.
_HOLD_OUT_SALT, _FOLD_SALT, _SUBSET_SALT = 1, 2, 3


class SplitPool(Protocol[Subset]):
    """Units, which are samples or groups, and choices of them. `draw.Units` says what each method gives."""

    @property
    def everything(self) -> Subset: ...
    def size(self, subset: Subset) -> int: ...
    def count(self, subset: Subset) -> int: ...
    def without(self, free: Subset, chosen: Subset) -> Subset: ...
    def where(self, free: Subset, salt: int, test: Callable[[Array], Array]) -> Subset: ...
    def nested(self, target: int, free: Subset, salt: int) -> Subset: ...
    def exact(
        self, target: int, free: Subset, salt: int, among: Subset | None = None, keep_last: bool = True, leave: int = 0
    ) -> Subset: ...
    def row_blocks(self, chosen: Mapping[str, Subset]) -> Iterator[tuple[str, Array]]: ...


def resolve_shares(spec: SplitSpec, from_source: tuple[str, ...], pool: int) -> dict[str, Share]:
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
            shares[name] = DEFAULT_FRACTION if carved else 0
    check_fractions(shares, [name for name, share in spec.shares.items() if share == AUTO])
    return shares | {"train": 1.0} if shares["train"] == AUTO else shares


def check_requested(spec: SplitSpec, found: Collection[str], from_source: tuple[str, ...]) -> None:
    for name, share in {**spec.shares, "folds": spec.folds}.items():
        split = "val" if name == "folds" else name
        if share and share != AUTO and split not in found and split not in from_source:
            cause = (
                "the source has no train split" if from_source and "train" not in from_source else "the rest take all"
            )
            raise ConfigError(f"data.split.{name} finds no samples to take, because {cause}. Leave it out.")


def draw_shares(
    pool: SplitPool[Subset], shares: dict[str, Share], spec: SplitSpec, unit_name: str = "samples"
) -> dict[str, Subset]:
    """Each split that fractions, counts and folds ask for. `unit_name` is what the units are."""
    free = everything = pool.everything
    total = pool.size(everything)
    chosen: dict[str, Subset] = {}

    def count(share: float) -> int:
        return share if isinstance(share, int) else max(1, round(share * total))

    def below(free: Subset, salt: int, share: float, scale: float = 1.0) -> Subset:
        return pool.where(free, salt, lambda keys: keys * scale < share)

    # The part of the pool that is not held out, as it was asked for: rounding and groups make the real one differ.
    left = 1.0
    # Test is taken from one end of the salt and val from the other, so that neither moves when the other grows.
    for name, salt in (("test", _HOLD_OUT_SALT), ("val", -_HOLD_OUT_SALT)):
        if isinstance(share := shares[name], int | float) and share:
            _check_count(name, share, pool.size(free))
            left -= share / total if isinstance(share, int) else share
            target = count(share) if left > TOLERANCE else total
            chosen[name] = below(free, salt, share) if spec.stable else pool.exact(target, free, salt, everything)
            free = pool.without(free, chosen[name])
    if spec.folds:
        chosen["val"] = _draw_fold(pool, free, spec.folds, spec)
        free, left = pool.without(free, chosen["val"]), left * (1 - 1 / spec.folds)
    share = shares["train"]
    if isinstance(share, float) and left + TOLERANCE < share < 1:
        raise ConfigError(
            f"data.split.train={share:g} is more than the {left:.3g} that val and test leave. "
            "Lower it, or give 1.0 for all that is left."
        )
    if share and (isinstance(share, int) or (isinstance(share, float) and share < left - TOLERANCE)):
        _check_count("train", share, pool.size(free))
        free = below(free, _SUBSET_SALT, share, left) if spec.stable else pool.nested(count(share), free, _SUBSET_SALT)
    everything_held_out = any(isinstance(part, float) and part == 1 for name, part in shares.items() if name != "train")
    if share and not everything_held_out:
        chosen["train"] = free
    for name, subset in chosen.items():
        if not pool.count(subset):
            raise ConfigError(
                f"data.split leaves {name} empty, with {pool.count(everything):,} {unit_name} to share. "
                f"Change the shares, or set data.split.{name}=0 to do without it."
            )
    return chosen


def _check_count(name: str, share: float, available: int) -> None:
    if isinstance(share, int) and share > available:
        raise ConfigError(f"data.split.{name}={share} asks for more than the {available:,} samples left. Lower it.")


def _draw_fold(pool: SplitPool[Subset], free: Subset, folds: int, spec: SplitSpec) -> Subset:
    if spec.stable:
        return pool.where(free, _FOLD_SALT, lambda keys: (keys * folds).astype(int) == spec.fold)
    if pool.count(free) < folds:
        raise ConfigError(f"data.split.folds={folds} is more than the {pool.count(free)} samples or groups. Lower it.")
    for fold in range(spec.fold + 1):
        chosen = pool.exact(
            round(pool.size(free) / (folds - fold)), free, _FOLD_SALT, keep_last=False, leave=folds - fold - 1
        )
        free = pool.without(free, chosen)
    return chosen
