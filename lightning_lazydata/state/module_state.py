"""`ModuleState`, the one owner of what a DataModule holds. It decides when the data is listed and prepared again."""

import copy
import dataclasses
from collections.abc import Iterable
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn

from lightning_lazydata.errors import ConfigError
from lightning_lazydata.pipeline.pipeline import Pipeline
from lightning_lazydata.pipeline.schedule import Schedule
from lightning_lazydata.sampling import distributed
from lightning_lazydata.sampling.epochs import HasTrainer
from lightning_lazydata.sampling.parse import PK, Custom, contradiction
from lightning_lazydata.sampling.selection import Selected
from lightning_lazydata.state import ranks
from lightning_lazydata.state.checks import guards, notes
from lightning_lazydata.state.data import Found, ModuleData
from lightning_lazydata.state.listing import draft_listing, with_split
from lightning_lazydata.state.prepared import (
    fixed_fingerprint,
    lists_again,
    of_samples,
    open_built,
)
from lightning_lazydata.state.settings import Settings
from lightning_lazydata.state.trained import Trained
from lightning_lazydata.system import CloudPickleMixin


class _Pickled(CloudPickleMixin):
    """Attributes on their way to another process. They may hold lambdas, or classes from a notebook cell."""


class ModuleState(ModuleData):
    """A DataModule's data, with all that changes it: Lightning's hooks, a checkpoint, and the user's setters."""

    def __init__(self, settings: Settings, module: HasTrainer | None = None, trained: Trained | None = None) -> None:
        super().__init__(settings, module, trained)
        #: Whether `trained` is surely a model's. A training loader may have been made only to look at a batch.
        self.knows_model = False
        #: The config and `repr` of a pipeline that was set during a fit. A resumed fit goes on with it.
        self.set_in_fit: dict[str, Any] | None = None
        #: Each `pipeline` and `schedule` that has had a training loader, by the hash of their steps.
        self.pipelines: dict[str, dict[str, Any]] = {}
        #: The hash of the training steps as a loader first had them, by `pipeline_number`.
        self.first_steps: dict[int, str] = {}
        #: The Trainer's stages that have yet to run after the last fit.
        self._after_fit: set[TrainerFn | None] = set()

    def __getstate__(self) -> tuple[dict[str, Any], _Pickled]:
        # These refer back to modules, so they have to be in the same pickle as those.
        links, rest = {"epochs": self.epochs, "scored": self.scored}, _Pickled()
        vars(rest).update({name: value for name, value in vars(self).items() if name not in links})
        return links, rest

    def __setstate__(self, state: tuple[dict[str, Any], _Pickled]) -> None:
        vars(self).update(vars(state[1]) | state[0])

    def prepare(self) -> None:
        """The hook `prepare_data`: lists the source again if that is due, and updates the cache."""
        trainer, prepared = self.epochs.trainer, self._current.prepared
        evaluates = trainer is not None and not self.epochs.fitting
        if evaluates:
            # A model that was fitted on this module is about to be scored on it.
            self.trained = dataclasses.replace(self.trained, classes=self.known_classes)
        if lists_again(self.settings, prepared, trainer.state.fn if trainer else None, self._after_fit):
            self.forget()
        self.ensure_prepared()
        if self.settings.has_index and not evaluates:
            self.copies()

    def ensure_prepared(self) -> None:
        """Does what loaders need, unless it has been done."""
        self._look_for_scans()
        preflight = self._preflight()
        preflight.check_decoding()
        for stream in self.settings.streams.values():
            # A dataset may download when it is made, and this is where one rank of a node does that.
            _ = stream.dataset
        if self.settings.has_index:
            self.prepared(preflight)

    def _look_for_scans(self) -> None:
        """NIfTI files may have been downloaded since the module was made."""
        if self._found.index is None:
            self.settings = self.settings.with_arrived_scans(self.settings.pipeline if self.pipeline_number else None)

    def forget(self) -> None:
        """Has the source listed again on next use."""
        self._found = Found()

    def setup(self) -> None:
        """The hook `setup`: gives every rank the seed and the data of rank 0. Every rank must call it."""
        self._look_for_scans()
        trainer, has_index = self.epochs.trainer, self.settings.has_index
        if has_index and (trainer is None or trainer.is_global_zero):
            self.ensure_prepared()
        if trainer is None:
            return
        if has_index:
            self.epochs.agree_on_seed()
        if has_index and trainer.world_size > 1:
            self._share_data(trainer)
            # Before the ranks met, each may have selected other samples.
            self.epochs.order = distributed.from_rank_zero(trainer, self.epochs.order)
        self._after_fit = set(TrainerFn) if self.epochs.fitting else self._after_fit - {trainer.state.fn}

    def _share_data(self, trainer: Trainer) -> None:
        leads_node = not trainer.local_rank and getattr(self.epochs.owner, "prepare_data_per_node", False)
        prepared_here = trainer.is_global_zero or (leads_node and self.is_prepared)
        if handle := ranks.exchange(trainer, self.settings, self.handle() if prepared_here else None):
            self.follow(handle)

    def handle(self) -> ranks.Handle:
        return ranks.Handle.of(self.settings, self.prepared())

    def follow(self, handle: ranks.Handle) -> None:
        """Takes another rank's data: by mapping its index or, where this node has no such file, by preparing it."""
        if handle.index and self.is_prepared and self.handle() == handle:
            return
        if (index := ranks.load_index(self.settings, handle.index)) is None:
            self.prepare()
        prepared = self.prepared() if index is None else open_built(self.settings, self._list(self._draft(index)))
        self._hold(ranks.matched(self.settings, prepared, handle))

    def set_pipeline(self, pipeline: Pipeline) -> None:
        """What has been prepared is kept, unless the cached samples change. Offline copies are looked up again."""
        old, new, prepared = self.settings, self.settings.with_pipeline(pipeline), self._found.prepared
        cached_with = (prepared and prepared.cached_with) or fixed_fingerprint(old.pipeline)
        reading = [(one.pipeline.schema, one.has_index and one.source.reads_scenes) for one in (old, new)]
        if fixed_fingerprint(pipeline) != cached_with or reading[0] != reading[1]:
            self.forget()
        else:
            self._found.prepared = prepared and dataclasses.replace(prepared, copies=None)
        self.settings, self.pipeline_number, self._found.statistics = new, self.pipeline_number + 1, None
        # A model that is in training keeps the statistics that it started with.
        if not self.epochs.trainer:
            self.trained = dataclasses.replace(self.trained, statistics=None)

    def with_steps(self, pipeline: Pipeline, schedule: Schedule) -> "ModuleState":
        """A copy with another pipeline and schedule, for the same model."""
        other = copy.copy(self)
        vars(other).update(_found=copy.copy(self._found))
        other.settings = dataclasses.replace(self.settings, schedule=schedule)
        other.set_pipeline(pipeline)
        other.trained = self.trained
        return other

    def set_loading(self, **changes: Any) -> None:
        """Changes settings that only loaders use, such as `batch_size`, from the next loader on."""
        self.settings = dataclasses.replace(self.settings, **changes)

    def start_training(self) -> None:
        """Notes that the model now trains on this data, so that it keeps its split, statistics and feature codes."""
        self.normalization()
        settings, listing, old = self.settings, self.prepared().listing, self.trained
        new = dataclasses.replace(
            old, statistics=old.statistics or self._found.statistics, encoding=self.feature_encoding()
        )
        if is_new := not listing.is_quick and not self._found.is_trained_on:
            guards.check_older_split(settings, listing, old, listing.splits.held_out)
            new = with_split(settings, listing, new)
        self.trained, self._found.is_trained_on = new, True
        if self.epochs.fitting and (is_new or not self.knows_model):
            self.note_fit()

    def note_fit(self) -> None:
        """Notes in the cache what a Trainer fits a model on, for when that model comes back with only its weights."""
        if (listing := self.prepared().listing).is_quick:
            return
        self.knows_model = True
        if self.trained.encoding:
            notes.note_encoding(self.settings, self.trained.encoding)
        for state in (self, self.scored):
            if state and state.settings.has_index:
                notes.note_split(state.settings, state.listing(), self.settings, listing.samples_of("train"))

    def restore(self, trained: Trained) -> None:
        """Takes what a checkpoint's model was trained with. Raises if the data's classes are others."""
        source = self.settings.indexed
        if source is not None and (as_trained := source.for_trained(trained.classes)) is not source:
            self.settings, self._found = dataclasses.replace(self.settings, indexed=as_trained), Found()
        trained.check_classes(self.known_classes)
        if self.is_prepared:
            trained.check_label_classes(self.prepared().whole.index)
        self.trained, self.knows_model = trained, bool(trained.split or trained.encoding)
        self.split_again()

    def split_again(self) -> None:
        """Splits the same index again, since the model or `scored` has changed. The cache has every sample already."""
        old, self._found.is_trained_on = self._found, False
        if old.listing is None:
            return
        listing = self._list(draft_listing(self.settings, old.listing.index, old.listing.contents))
        now, before = ((one.splits.fingerprints(one.index), one.is_legacy) for one in (listing, old.listing))
        if now != before:
            self._found = Found(listing.index, old.is_built, listing)
            if old.prepared:
                self._hold(of_samples(self.settings, listing, old.prepared.whole))

    def select(self, keys: Iterable[str] | None, weights: Any) -> None:
        """Has training draw from these samples from the next epoch on. Every rank must call it, and rank 0's holds."""
        self.settings.require_index("train")
        samples, splits = self.listed()
        chosen: Selected | ConfigError
        try:
            if weights is not None and isinstance(sampler := self.settings.sampler, PK | Custom):
                raise contradiction(sampler, "select's weights")
            chosen = Selected.of(samples.index, splits["train"], keys, weights)
        except ConfigError as error:
            # Raised on one rank alone, it would leave the others waiting.
            chosen = error
        if isinstance(chosen := distributed.from_rank_zero(self.epochs.trainer, chosen), ConfigError):
            raise chosen
        self.epochs.order.pending = chosen
