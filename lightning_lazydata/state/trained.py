"""`Trained`: what a model depends on besides its weights. Checkpoints hold it."""

from dataclasses import dataclass, field
from typing import Any, Self

from lightning_lazydata.batching.encoding import Encoding
from lightning_lazydata.errors import ConfigError, some
from lightning_lazydata.fields.kinds import IMAGE, PLANES, Schema
from lightning_lazydata.index.index import CategoryId, Index
from lightning_lazydata.pipeline.normalize import Normalization
from lightning_lazydata.pipeline.presets import BOX_PRESETS
from lightning_lazydata.splits.held_out import HeldOut

#: The classes of each of several named labels, the labels that have a row of values, the fields of maps and planes,
#: and whether there are boxes.
_TARGETS = ("label_classes", "row_labels", "maps", "planes", "boxes")


@dataclass(frozen=True)
class Trained:
    """What a model was trained with, on this module or in a restored checkpoint. It is empty before either."""

    classes: list[str] = field(default_factory=list)
    #: The samples that it was trained on, and those that were held out.
    held_out: HeldOut | None = None
    #: Hashes of its split, which is all that the checkpoints of earlier releases have.
    split: dict[str, str] | None = None
    #: For `normalize: dataset`.
    statistics: Normalization | None = None
    #: How a table's features are encoded.
    encoding: Encoding | None = None
    #: Each class's id in the COCO files.
    category_ids: list[CategoryId] = field(default_factory=list)
    #: What the model's outputs are, by the names in `_TARGETS`.
    targets: dict[str, Any] = field(default_factory=dict)

    def targets_of(self, index: Index | None, schema: Schema) -> dict[str, Any]:
        """`targets`, with whatever this data says of its own in their place."""
        dense = {name: kind for name, kind in schema.named.items() if kind.has_channels and kind != IMAGE}
        own: dict[str, Any] = {"maps": [name for name, kind in dense.items() if kind != PLANES]}
        own["planes"] = [name for name, kind in dense.items() if kind == PLANES]
        if index is not None:
            fields = index.meta.label_fields or {"label": "label"}
            own["row_labels"] = [name for name in fields if getattr(index.columns.get(fields[name]), "ndim", 1) > 1]
            own["label_classes"], own["boxes"] = index.meta.label_classes, index.box_labels is not None
        return self.targets | {name: value for name, value in own.items() if value}

    def check_classes(self, classes: list[str]) -> None:
        """Raises unless a label of these classes means what it meant in training."""
        old = self.classes
        # Classes that were known only by their ids may have been given names, as those of a Hugging Face Dataset have.
        were_ids = old == [str(number) for number in range(len(classes))][: len(old)]
        if not old or not classes or classes == old or (were_ids and not all(map(str.isdecimal, classes))):
            return
        gained, lost = ([name for name in one if name not in other] for one, other in ((classes, old), (old, classes)))
        change = " and ".join(f"{verb} {names[:5]}" for verb, names in (("gained", gained), ("lost", lost)) if names)
        raise ConfigError(
            f"The classes are not those that the model was trained on: they have {change or 'another order'}, so "
            "labels would mean other things. Restore the data, or set data.source.classes to the old names in their "
            "order. To train on new classes, load only the model's weights, and make a new LazyDataModule. For "
            "unlabelled photos in folders, give their source classes=[]."
        )

    def check_label_classes(self, index: Index) -> None:
        """As `check_classes`, for each of several named labels."""
        for name, classes in index.meta.label_classes.items():
            if classes and classes != (old := self.targets.get("label_classes", {}).get(name) or classes):
                raise ConfigError(
                    f"The classes of {name} are not those that the model was trained on: {some(old)}. Restore the "
                    f"data, or list them in that order as data.source.label.{name}."
                )

    def to_stored(self) -> dict[str, Any]:
        """Its entries in a checkpoint's data state."""
        return {
            "classes": self.classes,
            **self.targets,
            "split": self.split,
            "held_out": self.held_out and self.held_out.to_stored(),
            "normalization": self.statistics and self.statistics.to_stored(),
            "features": self.encoding and self.encoding.to_stored(),
            "category_ids": self.category_ids,
        }

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        # In the checkpoints of earlier releases, only the preset tells of boxes.
        stored = {"boxes": True, **stored} if stored.get("preset") in BOX_PRESETS else stored
        return cls(
            classes=list(stored["classes"]),
            held_out=HeldOut.from_stored(stored["held_out"]) if stored.get("held_out") else None,
            split=stored.get("split"),
            statistics=Normalization.of(**stored["normalization"]) if stored["normalization"] else None,
            encoding=Encoding.from_stored(stored["features"]) if stored.get("features") else None,
            category_ids=stored.get("category_ids", []),
            targets={name: stored[name] for name in _TARGETS if name in stored},
        )
