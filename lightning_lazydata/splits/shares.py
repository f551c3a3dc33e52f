"""The rules that turn the shares of `split` into splits. They are the same for a pool in memory and one in blocks."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Protocol, TypeVar

from lightning_lazydata.errors import ConfigError, log
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.splits.names import HELD_OUT_SPLITS
from lightning_lazydata.splits.spec import AUTO, DEFAULT_FRACTION, TOLERANCE, Share, SplitSpec, check_fractions

Subset = TypeVar("Subset")
# Each salt gives its own random order of the units. Changing one changes users' splits.
_HOLD_OUT_SALT, _FOLD_SALT, _SUBSET_SALT = 1, 2, 3


class SplitPool(Protocol[Subset]):
    """The samples that splits are drawn from, and the ways to choose a subset of them.

    A *unit* is what goes to a split as a whole: a sample, or a group. A *stratum* is the units of one class, or all of
    them if the split is not stratified. `free` is the subset that no split has taken yet.
    """

    @property
    def everything(self) -> Subset: ...

    def size(self, subset: Subset) -> int:
        """The number of samples."""

    def count(self, subset: Subset) -> int:
        """The number of units."""

    def without(self, free: Subset, chosen: Subset) -> Subset: ...

    def where(self, free: Subset, salt: int, test: Callable[[Array], Array]) -> Subset:
        """The free units whose sort keys, scaled to the range from 0 to 1, pass the test."""

    def exact(
        self, target: int, free: Subset, salt: int, among: Subset | None = None, keep_last: bool = True, leave: int = 0
    ) -> Subset:
        """`target` of the free samples, with each stratum within one of its share of `among` (by default, of `free`).

        With `keep_last`, a stratum's last unit goes only when nothing else is left, so that training sees every class.
        `leave` units stay free, whatever the target.
        """

    def nested(self, target: int, free: Subset, salt: int) -> Subset:
        """Like `exact`, but a larger target keeps all that a smaller one chose. Each stratum first gets one unit."""

    def row_blocks(self, chosen: Mapping[str, Subset]) -> Iterator[tuple[str, Array]]:
        """The name of each subset with its rows of the index, a block at a time."""


def resolve_shares(spec: SplitSpec, from_source: tuple[str, ...], pool_size: int) -> dict[str, Share]:
    """The shares with each `auto` replaced by a number, and 0 for a split that the source or the folds decide."""
    if spec.folds and "val" in from_source:
        raise ConfigError(
            "data.split.folds is set, but the source has its own val. Unset it, or give only the training data."
        )
    shares = dict(spec.shares)
    for name in HELD_OUT_SPLITS:
        if name in from_source and shares[name] != AUTO:
            log.info("data.split.%s=%r is not used, because the source has its own %s split", name, shares[name], name)
        if name in from_source:
            shares[name] = 0
        elif shares[name] == AUTO:
            carved = not spec.folds and pool_size >= 3 and (name == "val" or not from_source)
            shares[name] = DEFAULT_FRACTION if carved else 0
    check_fractions(shares, [name for name, share in spec.shares.items() if share == AUTO])
    return shares | {"train": 1.0} if shares["train"] == AUTO else shares


def check_requested(spec: SplitSpec, found: Collection[str], from_source: tuple[str, ...]) -> None:
    """Refuses a split that was asked for, but is neither among those `found` nor one of the source's own."""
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
    """Draws each split that a fraction, a count or a fold asks for. `unit_name` is for error messages."""
    free = everything = pool.everything
    total = pool.size(everything)
    chosen: dict[str, Subset] = {}

    def count(share: float) -> int:
        return share if isinstance(share, int) else max(1, round(share * total))

    def below(free: Subset, salt: int, share: float, scale: float = 1.0) -> Subset:
        return pool.where(free, salt, lambda keys: keys * scale < share)

    # The fraction of the pool that is not held out, as requested. Rounding and groups make the real one differ.
    left = 1.0
    # Test is taken from one end of the order and val from the other, so that neither moves when the other grows.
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
    """The validation set of fold `spec.fold`. The folds before it are drawn first, so that no two overlap."""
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
