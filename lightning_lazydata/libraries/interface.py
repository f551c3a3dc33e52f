"""What the rest of the package may ask about a step, whichever library it is from."""

import dataclasses
import functools
import importlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from lightning_lazydata.fields.kinds import Schema
from lightning_lazydata.libraries import kornia, monai
from lightning_lazydata.libraries.albumentations import dtypes
from lightning_lazydata.libraries.albumentations import record as albumentations_record
from lightning_lazydata.libraries.albumentations import traits as albumentations
from lightning_lazydata.libraries.albumentations.call import AlbumentationsCall
from lightning_lazydata.libraries.containers import nested
from lightning_lazydata.libraries.functions import FunctionCall
from lightning_lazydata.libraries.step import Call, Step, Traits
from lightning_lazydata.libraries.torchvision import traits as torchvision
from lightning_lazydata.libraries.torchvision.call import TorchvisionCall
from lightning_lazydata.libraries.volume_steps import IntensityWindow, Resample
from lightning_lazydata.seeds import StageRng

# Importing each enters its rules in the table.
for _file in sorted(Path(__file__).parent.glob("*/*_rules.py")):
    importlib.import_module(f"{__package__}.{_file.parent.name}.{_file.stem}")


def traits_of(step: Step) -> Traits:
    parts = tuple(nested(step.transform))
    if step.takes == "keywords":
        traits = albumentations.traits_of(step)
    elif isinstance(step.transform, Resample | IntensityWindow):
        resamples = isinstance(step.transform, Resample)
        traits = Traits(parts, is_opaque=False, generators="stage", moves=resamples, converts=not resamples)
    else:
        traits = Traits(parts) if step.takes == "sample" else torchvision.traits_of(step)
    return dataclasses.replace(
        traits,
        moves=traits.moves or kornia.moves(step.transform),
        # It is part of a cache's identity, so it must stay as it is, even where it errs on the safe side.
        mirrors=any(albumentations_record.may_mirror(part) or "Flip" in type(part).__name__ for part in parts),
    )


def call_of(step: Step, traits: Traits, schema: Schema, rng: StageRng, held: Sequence[Any] = ()) -> Call:
    """What runs a step in its library. `rng` is the one from `use_generators`, and `held` the user's own generators."""
    if step.takes == "keywords":
        return AlbumentationsCall(step, traits, rng, held)
    if step.takes != "sample":
        return TorchvisionCall(step, traits, schema)
    function: Any = step.transform
    if isinstance(function, Resample | IntensityWindow):
        function = functools.partial(function, schema=schema)
    return FunctionCall(monai.MonaiFunction(function, schema) if monai.is_transform(function) else function, schema)


def use_generators(step: Step, rng: StageRng) -> None:
    """Has a step draw from these generators, if its library lets it."""
    if step.takes == "keywords":
        # Each transform gets the same two. Seeding each alike would tie their decisions together.
        step.transform.set_random_state(rng.numpy, rng.python)


def pad_masks_with(step: Step, ignore_index: int | None) -> None:
    """Edits a private copy of a step to pad masks with `ignore_index`, unless the user gave them a fill.

    Rules, calls and the cache's recipe all read the fill from the transform, so they agree. One that cannot pad is left
    as it is, and keeps its cache.
    """
    if ignore_index is not None and step.takes != "sample":
        (albumentations if step.takes == "keywords" else torchvision).pad_masks_with(step.transform, ignore_index)


def clipping_part(step: Step, channels: int) -> str | None:
    """The name of a transform in the step that clips floats to 0-1, if it has one."""
    found = [part for part in albumentations.colour_steps(step.transform) if dtypes.clips(part, channels)]
    found += [*filter(torchvision.clips, nested(step.transform)), *kornia.clipping(step.transform)]
    return type(found[0]).__name__ if found else None


def deepcopy_memo(steps: Iterable[Step], rng: StageRng) -> dict[int, Any]:
    """A memo for `copy.deepcopy` that skips the generators which `use_generators` replaces. They are slow to copy."""
    return {id(leaf.py_random): rng.python for step in steps for leaf in albumentations.leaves(step.transform)}


def declared_kinds(transform: Any) -> dict[str, str]:
    """The kinds of field that a transform or a Compose declares, as albumentations' `additional_targets` does."""
    return albumentations.declared_kinds(transform)


def drawn_numbers(step: Step) -> list[float]:
    """The float parameters that a step drew in its last call, if its library keeps them."""
    kept = [getattr(part, "params", {}) for part in albumentations.parts(step.transform)]
    return [value for params in kept for value in params.values() if isinstance(value, float)]


def state_without_bookkeeping(value: Any) -> dict[str, Any] | None:
    """For an albumentations transform, the attributes that decide its result. For any other object, None."""
    if not albumentations.is_transform(value):
        return None
    return {name: item for name, item in vars(value).items() if name not in albumentations.BOOKKEEPING}
