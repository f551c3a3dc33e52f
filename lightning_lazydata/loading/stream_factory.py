"""The factory for data of which some splits, or all, are streams."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lightning_lazydata import config
from lightning_lazydata.cache.samples import Samples
from lightning_lazydata.errors import ConfigError, SourceError, log
from lightning_lazydata.loading import ranks, survey
from lightning_lazydata.loading.clock import Clock
from lightning_lazydata.loading.data import Data
from lightning_lazydata.loading.dataset import SplitDataset
from lightning_lazydata.loading.factory import Factory, Sizes, stage_of
from lightning_lazydata.loading.options import Options
from lightning_lazydata.loading.output import Output
from lightning_lazydata.loading.stream_loader import Passes, StreamLoader
from lightning_lazydata.loading.stream_reader import Reader, Recipe, Seat
from lightning_lazydata.pipeline.normalize import Normalization
from lightning_lazydata.sources.stream import Stream
from lightning_lazydata.splits import Splits, SplitSpec

_LOOKED_AT = 8
_ENDLESS = 1 << 62


class StreamFactory(Factory):
    """`data` has the other splits. Where there are none, its source is a stream, which refuses to be listed."""

    def __init__(self, streams: Mapping[str, Stream], split: SplitSpec, data: Data, options: Options, clock: Clock):
        super().__init__(data, options, clock)
        self._streams, self._only = dict(streams), isinstance(data.source, Stream)
        carved = self._only and (split.folds or any(share not in (0, "auto") for share in split.shares.values()))
        unusable = {
            "split": carved,
            "balance": options.balance and "train" in streams,
            "group_by_length": options.group_by_length and "train" in streams,
            "patches": data.grid,
            "on_error=skip": data.cache.skip_unreadable and self._only,
        }
        for name in (name for name, given in unusable.items() if given):
            fix = "Give each split its own: source={'train': ..., 'val': ...}." if name == "split" else "Leave it out."
            raise ConfigError(f"data.{name} needs a list of the samples, which a stream does not have. {fix}")
        named = {tuple(stream.classes) for stream in streams.values() if stream.classes}
        if len(named) > 1:
            raise ConfigError("The streams in data.source have different classes. Give each the same list.")
        self._classes = list(named.pop()) if named else []
        data.expect_classes(self._classes)

    def prepare(self, sizes: Sizes) -> None:
        for stream in self._streams.values():
            # A dataset may download when it is made, and this is where one rank of a node does that.
            _ = stream.dataset
        if not self._only:
            super().prepare(sizes)

    def setup(self, sizes: Sizes) -> None:
        if not self._only:
            super().setup(sizes)
        elif ranks.rank_and_world(self.clock.trainer)[0] == 0 and (summary := self._summary(sizes)) != self._announced:
            self._announced = summary
            log.info("%s", summary)

    def _summary(self, sizes: Sizes) -> str:
        streams = ", ".join(f"{split} streams from {stream.place()}" for split, stream in self._streams.items())
        if not self._only:
            return f"{streams}, {super()._summary(sizes)}"
        return f"{streams}; {self.data.pipeline}; workers {self._stream_workers(next(iter(self._streams)))}"

    @property
    def classes(self) -> list[str]:
        return self._classes or (self.data.known_classes if self._only else super().classes)

    def listed(self, split: str | None) -> tuple[Samples, Splits]:
        if split in self._streams:
            self._streams[split].scan()
        return super().listed(split)

    def dataset(self, split: str, stage: str | None) -> SplitDataset:
        self.listed(split)
        return super().dataset(split, stage)

    def _dataset_statistics(self) -> Normalization:
        if self._measured is None and "train" in self._streams:
            raise ConfigError("data.pipeline.normalize=dataset cannot be measured on a stream. Give {mean, std}.")
        return super()._dataset_statistics()

    def fields(self) -> dict[str, survey.Field]:
        split, stream = next(iter(self._streams.items()))
        recipe = Recipe(stream, self.data.stage("fixed"), self.data.stage(stage_of(split)), _LOOKED_AT, Output())
        reader = Reader(recipe, Seat(), self.clock.seed, 0, layout := self._layout(measured=False))
        reader.open()
        if not (part := reader.part()):
            raise SourceError(f"{stream.place()} gave no samples. Make its __iter__ start afresh for each pass.")
        return survey.fields(recipe.maker(part), np.arange(len(part)), layout, len(self.classes))

    def _sharded_by(self, split: str) -> str | None:
        sharded_by = self._streams[split].sharded_by
        # Uneven shards lose their ends under DDP. A score must not, so evaluation divides the whole where it can.
        return sharded_by if split == "train" else {"workers": None, "both": "ranks"}.get(sharded_by or "", sharded_by)

    def _stream_workers(self, split: str) -> int:
        count = self.options.workers(_ENDLESS, lambda: 0, ranks.ranks_on_node(self.clock.trainer))
        # Each further worker would read the whole stream again.
        rereads = self.options.num_workers == "auto" and self._sharded_by(split) not in ("workers", "both")
        return min(count, 1) if rereads else count

    def loader(self, split: str, stage: str, sizes: Sizes) -> Any:
        if split not in self._streams:
            if self._only:
                raise ConfigError(
                    f"There is no {split} split, and none can be carved from a stream. Give it a source: "
                    f"source={{'train': ..., '{split}': ...}}."
                )
            return super().loader(split, stage, sizes)
        options, trains = self.options, split == config.one_of(stage, ("train", "eval"), "stage") == "train"
        recipe = Recipe(
            self._streams[split],
            self.data.stage("fixed"),
            self.data.stage(stage),
            sizes["train" if trains else "eval"],
            Output(options.as_dict, options.collate_fn),
            shuffle=trains and bool(options.shuffle),
            drop_last=trains and options.drop_last,
            limit=options.samples_per_epoch if trains else None,
        )
        batch_stage, workers = self._batch_stage() if trains else None, self._stream_workers(split)
        return StreamLoader(
            Passes(split, recipe, self._layout(), batch_stage, self.clock, options, workers, self._sharded_by(split))
        )

    def _sets(self, kind: str, sizes: Sizes) -> list[str]:
        own = [name for name in self._streams if name.partition("/")[0] == kind]
        return own + ([] if self._only else super()._sets(kind, sizes))

    def _way_to_val(self) -> str:
        return "give it a source: source={'train': ..., 'val': ...}"

    def load(self, state: dict[str, Any]) -> None:
        super().load(state)
        # A stream has no place to go back to, so a resumed run opens the pass after the one that it left.
        if self.clock.fitting and "train" in self._streams:
            self.clock.next_epoch["train"] = state["next_epoch"]
