"""Syncs the cache with a source: finds what is missing or stale, builds it, and logs one line that says why."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from lightning_lazydata.cache.build import crashes
from lightning_lazydata.cache.build.executors import BuildExecutor
from lightning_lazydata.cache.build.shards import BuildJob, TaskResult, build
from lightning_lazydata.cache.build.trial import BuildEstimate, check_disk_space, check_values
from lightning_lazydata.cache.compare_records import TOLERANCE, agrees, row_at_edge
from lightning_lazydata.cache.digests import DigestCache
from lightning_lazydata.cache.inventory import note_index, remove_if_empty
from lightning_lazydata.cache.opened_files import ABSENT as NO_FILE
from lightning_lazydata.cache.opened_files import Versions
from lightning_lazydata.cache.preprocess import Preprocessor, with_sample_key
from lightning_lazydata.cache.recipe import differences, recipe_of
from lightning_lazydata.cache.step_files import StepFiles
from lightning_lazydata.cache.store import ABSENT, RecordLocations, Store
from lightning_lazydata.errors import CacheError, UnreadableError, byte_size, counted, log, some
from lightning_lazydata.fields.sample import Array, Sample, digest, same
from lightning_lazydata.files.atomic import hash_of
from lightning_lazydata.files.in_use import mark_in_use
from lightning_lazydata.fingerprint.fingerprinter import Fingerprinter
from lightning_lazydata.index.index import Index
from lightning_lazydata.storage.base import Storage

#: How many cached samples each sync makes again, and how many undecodable ones it tries again.
SPOT_CHECKS = 3
#: The time for each of those two. A scan or a video may take longer by itself.
SPOT_CHECK_S = 1.0
#: Adds the samples' contents to an index, given `DigestCache.inputs`.
AddContents = Callable[[Index, Array], Index]


def _random_rows(rows: Array) -> Iterator[int]:
    """A few of the rows, until the time is up. They differ in each run, so that over time every sample is checked."""
    end = time.process_time() + SPOT_CHECK_S
    for row in np.random.default_rng().choice(rows, min(len(rows), SPOT_CHECKS), replace=False).tolist():
        yield row
        if time.process_time() > end:
            return


def without_stamps(index: Index, **columns: Array) -> Index:
    """The index with these extra columns, and without the files' stamps, which only a sync needs."""
    kept = {name: column for name, column in index.columns.items() if name != "_stamp"}
    return Index.of_columns(kept | columns, index.meta)


class CacheSync:
    """One sync of a store with a source. Call `begin`, then `finish`, and in any case `close`."""

    #: Where the store has each sample's record, from `begin` on.
    _found: RecordLocations

    def __init__(self, preprocessor: Preprocessor, storage: Storage, index: Index, cache_dir: Path) -> None:
        self._index, self._digest_cache = index, DigestCache(cache_dir, preprocessor, index)
        recipe = recipe_of(preprocessor, storage, describe := Fingerprinter())
        self._preprocessor = preprocessor.watching(
            self._digest_cache.code_to_watch, hash_of(recipe) if describe.has_unknown_code else "", cache_dir
        )
        self._preprocessor.source_watcher.keep_files_of(self._digest_cache.holders)
        self._preprocessor.step_watcher.keep_files_of(describe.holders)
        self._runs_user_code = describe.has_unknown_code or bool(self._digest_cache.code_to_watch)
        self._step_files = StepFiles()
        self._stores = Store.generations(cache_dir, recipe, storage)
        self._store, self._stage = self._stores[0], preprocessor.stage.name
        self._heading = "" if self._stage == "fixed" else "offline copies: "
        #: The rows on which a store was found to differ from what `fixed` gives now, by its generation.
        self._differing: dict[int, int] = {}
        #: The store's shards that were there for a spot check, or that this sync made.
        self._trusted: set[str] = set()
        self._digests = self._digest_cache.digests()
        #: Which samples have yet to be hashed.
        self._unread = self._digests == b""
        self._stamps_failed = False
        #: Why samples could not even be opened, by their rows.
        self._unopened: dict[int, str] = {}
        self._reasons: list[str] = []
        self._build_lock = contextlib.ExitStack()
        #: While this object lives, the stores that were looked at are in use, which keeps a cleaner away.
        self._user = contextlib.ExitStack()
        #: The folder for drafts and the trial's figures, from `begin`, if there is anything to build.
        self._pending: tuple[Path, BuildEstimate] | None = None

    def begin(self, executor: BuildExecutor) -> dict[int, Sample] | None:
        """Finds what is missing, and returns a few of those samples after `fixed` by their rows, or None."""
        self._found = self._retry_unreadable(self._spot_check(self._locate(hold=True)), executor)
        self._plan_build(executor)
        return self._pending and self._pending[1].samples

    def _plan_build(self, executor: BuildExecutor) -> None:
        """If records are missing, takes the lock for building them and runs the trial."""
        self._pending = locked = None
        while len(self._found.missing()) and locked != self._store.generation:
            self._build_lock.close()
            # The job is named by its keys, so a copy of the data waits for this build, and other data does not.
            job, locked = f"{int(self._index.hashes.sum()):016x}", self._store.generation
            drafts = self._build_lock.enter_context(self._store.building(job, self._user))
            # Whoever had the lock may have built it all, and with other results than this process would get.
            self._found = self._spot_check(self._locate())
        estimate, crashed = crashes.run_trial(executor, self._preprocessor, self._index, self._found.missing())
        for row, crash in crashed.items():
            self._digests[row], self._found.unreadable[row] = crashes.commit_crash(crash, self._store), crash.reason
            self._unread[row] = False
        if len(self._found.missing()):
            self._pending = drafts, estimate

    def close(self) -> None:
        """Releases the build lock, if it is held, and removes the store if nothing came of the build."""
        self._build_lock.close()
        if self._store.is_empty():
            self._user = contextlib.ExitStack()
            remove_if_empty(self._store.paths)

    def finish(self, executor: BuildExecutor, add_contents: AddContents | None = None) -> Index:
        """Builds what is missing, and returns the index with the place of each sample's record."""
        if not self._pending:
            log.info("%sreusing %s", self._heading, self._count_cached(self._found))
        while self._pending:
            # A build of overlapping data may have added records meanwhile.
            self._found = self._spot_check(self._build(*self._pending, executor))
            self._plan_build(executor)
        self._build_lock.close()
        with contextlib.suppress(OSError):
            self._store.mend_manifest()
        found = self._found
        self._digest_cache.note_opened(None, self._preprocessor.source_watcher.kept)
        self._digest_cache.save(self._digests)
        self._digest_cache.save_recipe(self._store.recipe)
        index = add_contents(self._index, self._digest_cache.inputs) if add_contents else self._index
        placed = without_stamps(index, _shard=found.shard, _row=found.row).with_meta(
            store=self._store.folder.name, shards=found.names, unreadable=dict(sorted(found.unreadable.items()))
        )
        index = placed.shared(self._store.paths.indexes)
        if index.path:
            mark_in_use(index.path, self._user)
            self._note_current_index(index.path)
        return index

    def has_all(self) -> bool:
        """Whether the store is known to have every sample. No sample is read, and nothing is written."""
        return not self._unread.any() and not len(self._locate().missing())

    def dry_run(self) -> tuple[Store, RecordLocations, str]:
        """A dry run: the store, what it holds of the source, and a description of the work. Nothing is written."""
        found = self._locate()
        return self._store, found, self._describe_work(found)

    def _note_current_index(self, index: Path) -> None:
        """Records which index is this source's, so that the cleaner knows its earlier ones to be superseded."""
        source = self._preprocessor.source
        # Data in memory has no path to identify it, so each of its indexes gets its own note and is never superseded.
        name = hash_of([source.place(), Fingerprinter()(source.identity())]) if source.anchor else index.stem[:16]
        with contextlib.suppress(OSError):
            note_index(self._store.paths, name, source.place(), index)

    def _locate(self, hold: bool = False) -> RecordLocations:
        """Hashes the samples whose digests are not known, and looks all of them up in the store."""
        if hold:
            self._store.hold(self._user)
        # An empty store has nothing to look up, so the build can hash each file as it reads it, and read it once.
        if self._unread.any() and not self._store.is_empty():
            rows = np.flatnonzero(self._unread)
            self._digests[rows], self._unopened = self._digest_cache.read(self._preprocessor, self._index, rows)
            self._unread[:] = False
        found = self._store.locate(self._step_files.record_digests(self._store, self._digests))
        found.unreadable |= self._unopened
        return found

    def _retry_unreadable(self, found: RecordLocations, executor: BuildExecutor) -> RecordLocations:
        """Tries a few undecodable samples again: a decoder may have been installed, or memory freed, since."""
        for row in _random_rows(np.array([row for row in found.unreadable if row not in self._unopened], int)):
            if crashes.is_crash(found.unreadable[row]):
                if crashes.crashes_again(executor, self._preprocessor, self._index, row):
                    continue
                self._store.forget_unreadable(lambda content, _: content == self._digests[row])  # noqa: B023
            else:
                try:
                    with with_sample_key(self._index.keys[row]):
                        self._preprocessor.record(self._preprocessor.read(self._index.row(row)))
                except (UnreadableError, MemoryError):
                    continue
                self._store.forget_unreadable(lambda _, reason: not crashes.is_crash(reason))
            self._reasons.append(f"{self._index.keys[row]} can now be read")
            return self._retry_unreadable(self._locate(), executor)
        return found

    def _spot_check(self, found: RecordLocations) -> RecordLocations:
        """Makes a few cached samples again, to catch a change that the recipe and the stamps have missed.

        A sample that has shown such a change before is always checked, since the change may affect few others.
        """
        # The last entry stands for ABSENT.
        unchecked = np.array([*(name not in self._trusted for name in found.names), False])[found.shard]
        telling = [*self._differing.values(), *row_at_edge(self._index)]
        for content in filter(None, (store.differs_at for store in reversed(self._stores))):
            telling += np.flatnonzero(self._digests == content)[:1].tolist()
        telling = [row for row in dict.fromkeys(telling) if unchecked[row]]
        # Only the user's code can depend on what the recipe does not see, so only that is worth a slow sample.
        is_cheap = self._store.manifest().get("seconds", 0) <= SPOT_CHECK_S
        drawn = _random_rows(np.flatnonzero(unchecked)) if is_cheap or self._runs_user_code else ()
        for row in itertools.chain(telling, (row for row in drawn if row not in telling)):
            if self._invalidate_if_stale(row, found):
                return self._spot_check(self._locate(hold=True))
        self._trusted.update(found.names)
        return found

    def _leave_store(self, row: int) -> None:
        """Switches to another store of the recipe, since this one's record of the row is not what `fixed` gives now.

        It takes a store that has the sample and has not been ruled out, or else starts a new one.
        """
        self._differing[self._store.generation], self._trusted = row, set()
        self._stores = Store.generations(self._store.cache_dir, self._store.recipe, self._store.storage)
        for store in self._stores:
            filed_under = self._step_files.record_digests(store, self._digests[[row]])
            if store.generation not in self._differing and store.locate(filed_under).names:
                self._store = store
                return
        # The latest may be one that another process has just begun, for the same reason.
        latest = self._stores[0]
        if latest.generation <= max(self._differing):
            latest = dataclasses.replace(latest, generation=max(self._differing) + 1, differs_at=self._digests[row])
        self._store = latest

    def _invalidate_if_stale(self, row: int, found: RecordLocations) -> bool:
        """Compares a cached record with a fresh one. If they differ, drops what is out of date and returns True.

        If the file has changed unnoticed, all files are hashed again. If the shard fails its checksum, it is removed.
        Otherwise `fixed` gives other results than it did, and the sync switches to another store.
        """
        key, name = self._index.keys[row], found.names[found.shard[row]]
        with with_sample_key(key):
            try:
                raw = self._preprocessor.read(self._index.row(row))
            except UnreadableError:
                raw = {}
            if digest(raw).rstrip(b"\0") != self._digests[row]:
                if self._stamps_failed:
                    raise CacheError(
                        f"{key} is different each time that it is read. Use data/storage=none for such data."
                    )
                self._stamps_failed = True
                self._unread[:] = True
                return True
            opened: Versions = {}
            try:
                decoded = self._preprocessor.decode(raw, opened)
                fresh = self._preprocessor.encode(self._preprocessor.transform(decoded, opened))
            except (UnreadableError, MemoryError):
                # The same bytes were decoded once, perhaps by a plugin that this process has not loaded.
                return False
        check_values(self._preprocessor, self._index, decoded)
        used = self._step_files.used.get(self._digests[row], {})
        if unknown := [path for path, version in opened.items() if version != NO_FILE and path not in used]:
            self._reasons.append(f"{self._stage} reads {unknown[0]}, which the cache did not know")
            self._leave_store(row)
            return True
        try:
            stored = self._store.read(found, row)
            if same(fresh, stored, TOLERANCE):
                return False
        except Exception:
            if self._store.is_intact(name):
                raise
        if not self._store.is_intact(name):
            # If one shard is corrupt, others may be too.
            self._store.discard(corrupt := [other for other in found.names if not self._store.is_intact(other)])
            self._reasons.append(f"{counted(len(corrupt), 'shard')} failed the checksum")
            return True
        with with_sample_key(key):
            if agrees(self._preprocessor, raw, fresh, stored, self._store.manifest().get("cpu")):
                return False
            self._preprocessor.check_repeatable(decoded)
        if not self._differing:
            outside = "through something outside its code and arguments"
            self._reasons.append(f"{self._stage} now gives another result for {key}, {outside}")
        self._leave_store(row)
        return True

    def _build(self, drafts: Path, estimate: BuildEstimate, executor: BuildExecutor) -> RecordLocations:
        """Builds the missing records, and returns where all of them are."""
        missing = self._found.missing()
        size = check_disk_space(estimate, self._store.storage, len(missing), len(self._index), drafts)
        estimate.samples, estimate.records = {}, []
        log.info("%s, about %s in %s", self._describe_work(self._found), byte_size(size), self._store.folder)
        self._digest_cache.save_recipe(self._store.recipe)
        self._store.discard(self._found.damaged)
        job = BuildJob(self._preprocessor, self._store.storage, drafts, dict(self._preprocessor.step_watcher.kept))
        with contextlib.closing(build(job, self._store, self._index, missing, estimate, executor)) as results:
            for rows, result in results:
                self._take_in(rows, result)
        if estimate.seconds > SPOT_CHECK_S:
            self._store.note(seconds=estimate.seconds)
        self._unread[:] = False
        found = self._locate()
        if len(found.missing()):
            raise CacheError(f"Shards were removed from {self._store.folder} during the build. Run again.")
        return found

    def _take_in(self, rows: Array, result: TaskResult) -> None:
        self._digests[rows] = result.digests
        for at, hashes in result.inputs.items():
            self._digest_cache.inputs[rows[at]] = hashes
        self._trusted.update(draft.name for draft in result.drafts)
        self._unopened |= {int(rows[at]): why for at, why in result.unreadable.items()}
        self._step_files.commit(self._store, result.step_files)
        self._digest_cache.note_opened(None, result.kept_source_files)
        for at, opened in result.source_files.items():
            self._digest_cache.note_opened(int(rows[at]), opened)

    def _count_cached(self, found: RecordLocations) -> str:
        return counted(int((found.shard != ABSENT).sum()), "sample")

    def _describe_work(self, found: RecordLocations) -> str:
        """The log line of a build, such as `reusing 10 samples; 2 new, 1 changed`."""
        missing, reasons, seen_before = found.missing(), list(self._reasons), (self._digest_cache.previous != b"").any()
        if found.damaged:
            reasons.append(f"{counted(len(found.damaged), 'shard')} missing or truncated")
        outdated = (self._step_files.outdated.get(content) for content in self._digests[missing].tolist())
        if paths := next(filter(None, outdated), None):
            reasons.append(f"{' or '.join(paths[:3])} changed")
        # If this store has some of the data, the last recipe is of a pipeline that is used beside it: not a change.
        work = counted(len(missing), "sample")
        if not reasons and not found.names and (last := self._digest_cache.last_recipe()):
            if changes := list(differences(last, self._store.recipe)):
                return f"{self._heading}building {work} in a new cache ({some(changes, 3)})"
            if self._store.generation and seen_before:
                reasons.append(f"an earlier run found that {self._stage} now gives other results")
        previous = self._digest_cache.previous[missing]
        new = int((previous == b"").sum())
        changed = int(((previous != b"") & (previous != self._digests[missing])).sum())
        if self._differing and found.names:
            # It has gone back to a store that it agrees with.
            reasons = reasons[1:]
        if reasons:
            work = f"rebuilding: {some(reasons, 3)}; {work}"
        elif seen_before and not self._unread.any() and new + changed == len(missing):
            work = ", ".join(f"{count:,} {kind}" for count, kind in ((new, "new"), (changed, "changed")) if count)
        else:
            work = f"building {work}"
        return self._heading + (f"reusing {self._count_cached(found)}; {work}" if found.names else work)
