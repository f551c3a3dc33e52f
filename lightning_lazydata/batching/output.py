"""The form in which a model gets a batch: `(input, target)`, a dict of fields, or what a `collate_fn` makes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lightning_lazydata.core.sample import BOX_FIELDS, Sample


@dataclass(frozen=True)
class Output:
    """Puts fields into the form that the `as_dict` and `collate_fn` arguments ask for."""

    as_dict: bool = True
    collate_fn: Callable[[list[Any]], Any] | None = None
    #: The columns of the index that become fields.
    index_fields: tuple[str, ...] = ()

    def format(self, fields: Sample) -> Any:
        """The fields of a batch or of one item, as the model takes them."""
        if "input_ids" in fields:
            # As Hugging Face models take them: `model(**batch)`.
            extras = () if self.as_dict else {"index", *self.index_fields} - {"label", "features", "input_ids"}
            names = {} if "labels" in fields else {"label": "labels"}
            return {names.get(name, name): value for name, value in fields.items() if name not in extras}
        given = fields.get("image", fields.get("features"))
        if "text" in fields and "image" not in fields:
            given = None
        elif "image" in fields and "features" in fields and "boxes" not in fields:
            given = fields["image"], fields["features"]
        if self.as_dict or given is None:
            return fields
        if "boxes" in fields:
            target = {name: fields[name] for name in ("boxes", *BOX_FIELDS) if name in fields}
            if isinstance(fields["boxes"], list):
                return given, [dict(zip(target, values, strict=True)) for values in zip(*target.values(), strict=True)]
            return given, target
        target_name = next((name for name in ("mask", "label") if name in fields), None)
        return (given, fields[target_name]) if target_name else given
