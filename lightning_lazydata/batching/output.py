"""The form in which a model gets a batch: `(input, target)`, a dict of fields, or what a `collate_fn` makes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from lightning_lazydata.errors import log, some
from lightning_lazydata.fields.kinds import BY_NAME, Schema
from lightning_lazydata.fields.sample import BOX_FIELDS, Sample

#: The fields of a detection target that are about the whole image.
_PER_IMAGE = ("image_id", "index", "original_size")
#: Fields that the package adds. The log does not report it when a batch leaves them out.
_ADDED = ("index", "window", "box_ids", "affine")


@dataclass(frozen=True)
class Output:
    """Puts fields into the form that the `as_dict` and `collate_fn` arguments ask for."""

    as_dict: bool = True
    collate_fn: Callable[[list[Any]], Any] | None = None
    #: The columns of the index that become fields.
    index_fields: tuple[str, ...] = ()
    #: Fields that only steps read. The log does not report it when a batch leaves them out.
    internal: frozenset[str] = frozenset()
    schema: Schema = field(default_factory=Schema)
    #: The user's name for `image`, if it is another.
    image_name: str | None = None
    #: The field of each of several named labels.
    labels: dict[str, str] = field(default_factory=dict)
    _reported: set[str] = field(default_factory=lambda: set(_ADDED), compare=False, repr=False)

    def named(self, fields: Sample) -> Sample:
        """The fields under the names that the user gave them."""
        names = {kind: name for name, kind in self.schema.declared.items() if kind in BY_NAME}
        names |= {"image": self.image_name} if self.image_name else {}
        # Among the steps it has another name, since `area` may be a field of the user's.
        names |= {"box_area": "area"} if "box_area" in fields and "area" not in fields else {}
        return {names.get(name, name): value for name, value in fields.items()} if names else fields

    def format(self, fields: Sample) -> Any:
        """The fields of a batch or of one item, as the model takes them."""
        if label := {name: fields[own] for name, own in self.labels.items() if own in fields}:
            fields = {name: value for name, value in fields.items() if name not in self.labels.values()}
            fields["label"] = label
        if "input_ids" in fields:
            # As Hugging Face models take them: `model(**batch)`.
            extras = set() if self.as_dict else {"index", *self.index_fields} - {"label", "features", "input_ids"}
            self._log_dropped(fields, fields.keys() - extras)
            names = {} if "labels" in fields else {"label": "labels"}
            return {names.get(name, name): value for name, value in fields.items() if name not in extras}
        inputs = [name for name in ("image", *self.schema.images) if name in fields]
        inputs += ["features"] if "features" in fields and not (inputs and "boxes" in fields) else []
        if self.as_dict or not inputs or ("text" in fields and "image" not in fields):
            return self.named(fields)
        given = fields[inputs[0]] if len(inputs) == 1 else tuple(fields[name] for name in inputs)
        if "boxes" in fields:
            target = {name: fields[name] for name in ("boxes", *BOX_FIELDS) if name in fields}
            if "original_size" in fields:
                target |= {name: fields[name] for name in _PER_IMAGE if name in fields}
            self._log_dropped(fields, [*inputs, *target])
            target = {"area" if name == "box_area" else name: value for name, value in target.items()}
            if isinstance(fields["boxes"], list):
                return given, [dict(zip(target, values, strict=True)) for values in zip(*target.values(), strict=True)]
            return given, {name: torch.tensor(v) if type(v) is int else v for name, v in target.items()}
        declared = [*self.schema.followers, *({"keypoints"} & set(self.schema.declared.values()))]
        preferred = ("mask", *({"target"} & set(declared)), "label", *declared)
        targets = [name for name in preferred if name in fields][:1]
        self._log_dropped(fields, inputs + targets)
        return (given, fields[targets[0]]) if targets else given

    def _log_dropped(self, fields: Sample, kept: Iterable[str]) -> None:
        if dropped := fields.keys() - kept - self.internal - self._reported:
            self._reported.update(dropped)
            log.info("batches leave out %s; data.as_dict=true gives every field", some(sorted(map(repr, dropped))))
