"""`Cache`: the arguments that say where and how samples are cached. It opens a source's samples through them."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lightning_lazydata.cache.build.executors import BuildExecutor
from lightning_lazydata.cache.build.trial import estimate_build
from lightning_lazydata.cache.preprocess import Preprocessor
from lightning_lazydata.cache.sync import AddContents, CacheSync, without_stamps
from lightning_lazydata.fields.sample import Sample
from lightning_lazydata.files.cache_paths import CachePaths, StorePaths
from lightning_lazydata.files.derived import DerivedFiles
from lightning_lazydata.files.in_use import mark_in_use
from lightning_lazydata.index.index import CONTENT, Index
from lightning_lazydata.pipeline.running.stage import Stage
from lightning_lazydata.samples.stored import LiveSamples, Samples, SceneSamples, ShardSamples, is_lazy
from lightning_lazydata.shards.locators import CacheLocator
from lightning_lazydata.shards.reader import ShardReader
from lightning_lazydata.sources.base import Source
from lightning_lazydata.sources.exported import Exported
from lightning_lazydata.storage.base import Storage
from lightning_lazydata.storage.codecs import Codec
from lightning_lazydata.storage.memmap import Memmap

# With no storage, a smaller index is not worth a file.
_WORTH_SHARING_BYTES = 1 << 20
_MOST_TRIED = 4096


@dataclass
class PendingSync:
    """A cache that has been checked but not yet built. The caller can look at `tried` first, then call `finish`."""

    #: A few samples after `fixed`, by their rows; None if nothing is to be built.
    tried: dict[int, Sample] | None
    _build: Callable[[], Samples]

    def finish(self) -> Samples:
        """Builds what the cache lacks, and returns the samples. It drops `tried`, which may be large."""
        self.tried = None
        return self._build()


@dataclass(frozen=True)
class Cache:
    """The DataModule's arguments that say where and how samples are cached."""

    folder: Path
    storage: Storage | None
    codec: Codec
    executor: BuildExecutor
    skip_unreadable: bool

    @property
    def derived(self) -> DerivedFiles:
        """The derived files that are kept beside the stores."""
        return DerivedFiles(CachePaths(self.folder).derived)

    def holds_batches(self, source: Source) -> bool:
        """Whether these samples will be `lazy` once they are cached. It needs no cache to tell."""
        if isinstance(source, Exported):
            reader, codec = source.prebuilt_shards()
            return is_lazy(codec, reader.locator.is_mapped) and reader.locator.files_stay
        if self.storage is None:
            return source.in_place
        with tempfile.TemporaryDirectory() as folder:
            offsets = self.storage.write(Path(folder, "shard"), [{"image": np.zeros((1, 1, 3), np.uint8)}])
        return is_lazy(self.codec, offsets is not None)

    def has_all(self, source: Source, fixed: Stage, index: Index) -> bool:
        """Whether a sync would have nothing to build, as far as is known without reading a sample."""
        if self.storage is None:
            return True
        return CacheSync(Preprocessor(source, fixed, self.codec), self.storage, index, self.folder).has_all()

    @contextlib.contextmanager
    def sync(
        self, source: Source, fixed: Stage, index: Index, add_contents: AddContents | None = None
    ) -> Iterator[PendingSync]:
        """Starts to bring the cache up to date with a source's index. Call `finish` inside the block.

        Another process that would build the same samples waits until then, or until the block is left.
        """
        if isinstance(source, Exported):
            yield PendingSync(None, lambda: self.open(source, fixed, index))
        elif self.storage is None:
            rows = np.linspace(0, len(index) - 1, min(len(index), _MOST_TRIED)).astype(int)
            preprocessor = Preprocessor(source, fixed, Codec(), keeps_pixels=False)
            yield PendingSync(
                estimate_build(preprocessor, index, rows).samples,
                lambda: self._finish_live(source, fixed, index, add_contents),
            )
        else:
            with contextlib.closing(
                CacheSync(Preprocessor(source, fixed, self.codec), self.storage, index, self.folder)
            ) as sync:
                yield PendingSync(
                    sync.begin(self.executor),
                    lambda: self.open(source, fixed, sync.finish(self.executor, add_contents)),
                )

    def _finish_live(self, source: Source, fixed: Stage, index: Index, add_contents: AddContents | None) -> Samples:
        """Finishes a sync with no storage: finds the unreadable samples to skip, or maps a large index from a file."""
        if self.skip_unreadable and not source.in_place:
            decoder = Preprocessor(source, fixed.with_steps(()), Codec(), keeps_pixels=False)
            # `sync` lives until we return, so its hold on the store lasts until the samples hold their index.
            with contextlib.closing(CacheSync(decoder, Memmap(), index, self.folder)) as sync:
                sync.begin(self.executor)
                index = sync.finish(self.executor, add_contents)
        elif not (index.is_lazy or index.path) and index.nbytes > _WORTH_SHARING_BYTES:
            # Until its contents have been read, an index needs its stamps to find the saved ones.
            index = without_stamps(index) if CONTENT in index.columns else index
            index = index.shared(CachePaths(self.folder).indexes)
        return self.open(source, fixed, index)

    def open(self, source: Source, fixed: Stage, index: Index) -> Samples:
        """The samples of an index that `sync` made, in this process or another."""
        if isinstance(source, Exported):
            return ShardSamples(index, *source.prebuilt_shards())
        samples: Samples
        if self.storage is None or not index.meta.store:
            # Under fast_dev_run, images lose what they would lose in the cache.
            codec = self.codec if self.codec.lossy and not source.in_place else Codec()
            samples = LiveSamples(index, Preprocessor(source, fixed, codec))
        else:
            store = StorePaths(self.folder / str(index.meta.store))
            reader = ShardReader(CacheLocator(store.shards, index.meta.shards, self.storage))
            if source.reads_scenes:
                samples = SceneSamples(index, reader, Preprocessor(source, fixed, self.codec))
            else:
                samples = ShardSamples(index, reader, self.codec)
        if index.path:
            mark_in_use(index.path, samples)
        return samples
