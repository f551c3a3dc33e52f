"""Partners: the other samples that steps such as Mosaic, FDA and HistogramMatching need."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from lightning_lazydata.fields.sample import Array, PartnerList, Sample, box_rows
from lightning_lazydata.index.hashing import mix
from lightning_lazydata.index.index import IGNORED_BOX, NO_LABEL, Index
from lightning_lazydata.libraries.step import PartnerNeed
from lightning_lazydata.samples.stored import Samples

# For each field of a box, the column of the index that has it.
_BOX_COLUMNS = {"labels": "_box_labels", "iscrowd": "_box_iscrowd"}


def label_boxes(sample: Sample, index: Index, row: int, trains: bool = False) -> Sample:
    """Gives the boxes that are left after `fixed` their labels and other columns from the index, by `box_ids`."""
    if "box_ids" in sample:
        ids, columns = sample.pop("box_ids"), index.columns
        sample |= {name: columns[column][row][ids] for name, column in _BOX_COLUMNS.items() if column in columns}
        if "iscrowd" in sample and (flags := sample["iscrowd"]).any():
            sample["iscrowd"] = np.minimum(flags, 1)
            if trains:
                sample |= box_rows(sample, flags == 0 if _is_from_coco(index, row) else flags != IGNORED_BOX)
    return sample


def _is_from_coco(index: Index, row: int) -> bool:
    """VOC's `difficult` objects are marked as crowds too, but are single objects. Only COCO gives its images ids."""
    ids = index.columns.get("_image_id", index.columns.get("image_id"))
    return "_box_iscrowd" in index.columns and ids is not None and bool(ids[row] != NO_LABEL)


class Partners(NamedTuple):
    """The samples that partners are drawn from, as they are after `fixed`, or any one of their offline copies."""

    samples: Samples
    rows: Array

    def drawn(self, needs: Mapping[str, PartnerNeed], seed: int, trains: bool) -> dict[str, PartnerList]:
        """The partners of the sample with this seed, by the field in which a step looks for them."""
        found = {}
        for number, (name, need) in enumerate(needs.items()):
            seeds = mix(np.arange(need.samples), seed, number)
            rows = self.rows[(mix(seeds, 1) % np.uint64(len(self.rows))).astype(np.int64)]
            read = self.samples.copy_rows(rows, mix(seeds, 2) % np.uint64(self.samples.copies))
            samples = [
                label_boxes(self.samples.read(copy, own), self.samples.index, row, trains)
                for row, copy, own in zip(rows.tolist(), read.tolist(), seeds.tolist(), strict=True)
            ]
            found[name] = PartnerList(samples if need.whole else [sample["image"] for sample in samples])
        return found
