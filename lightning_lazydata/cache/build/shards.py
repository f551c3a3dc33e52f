"""Builds the shards that a store lacks, in parallel, and commits each one as it is finished."""

import contextlib
import itertools
import math
import socket
import sys
from collections.abc import Generator, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from lightning_lazydata import system
from lightning_lazydata.cache.build.crashes import Crash, commit_crash, run_surviving
from lightning_lazydata.cache.build.executors import BuildExecutor
from lightning_lazydata.cache.build.progress import progress
from lightning_lazydata.cache.build.read_ahead import read_ahead
from lightning_lazydata.cache.build.trial import BuildEstimate
from lightning_lazydata.cache.compare_records import agrees, cpu_fingerprint
from lightning_lazydata.cache.opened_files import Versions
from lightning_lazydata.cache.preprocess import Preprocessor, is_fault_of_content, with_sample_key
from lightning_lazydata.cache.step_files import TaskFiles
from lightning_lazydata.cache.store import Store
from lightning_lazydata.errors import UnreadableError, WorkerError
from lightning_lazydata.fields.sample import Array, Sample, digest
from lightning_lazydata.files.arrayfile import map_arrays
from lightning_lazydata.index.index import Index
from lightning_lazydata.shards.format import DIGEST
from lightning_lazydata.shards.reader import read_draft
from lightning_lazydata.shards.writer import Draft, ShardWriter
from lightning_lazydata.storage.base import Record, Storage

# A task is limited in bytes, seconds and samples, and to a sixteenth of a worker's share, so that a crash loses little.
SHARD_BYTES, _TASK_SECONDS, TASK_SAMPLES, TASKS_A_WORKER = 64 << 20, 10.0, 16384, 16
# An update is not cut into tasks shorter than this just to keep workers busy: each start reads every shard's table.
_LEAST_TASK_SECONDS = 0.5
# How many tasks have a record made again by `_WorkerCheck`.
_COMPARED = 3


@dataclass
class TaskResult:
    """What one task of a build made. Samples are numbered by their position in the task."""

    #: Empty for a sample that could not be opened.
    digests: list[bytes] = field(default_factory=list)
    #: The hashes of the inputs of each sample that could be opened.
    inputs: dict[int, list[int]] = field(default_factory=dict)
    drafts: list[Draft] = field(default_factory=list)
    unreadable: dict[int, str] = field(default_factory=dict)
    #: The unreadable samples whose content is at fault. Any other may be read next time.
    undecodable: list[int] = field(default_factory=list)
    cpu: str = field(default_factory=cpu_fingerprint)
    #: The files that the user's code opened to read each sample, and those that it keeps for all of them.
    source_files: dict[int, Versions] = field(default_factory=dict)
    kept_source_files: Versions = field(default_factory=dict)
    step_files: TaskFiles = field(default_factory=TaskFiles)


@dataclass(frozen=True)
class BuildJob(system.CloudPickleMixin):
    """What a worker runs for each task: it preprocesses the task's samples, and writes drafts into `folder`."""

    preprocessor: Preprocessor
    storage: Storage
    folder: Path
    #: The files that the steps keep in the main process. A worker may have read them as it imported the user's code.
    kept: Versions
    #: For workers that may be on other machines, the versions that their libraries must have.
    libraries: dict[str, Any] | None = None

    def run(self, index: Index) -> TaskResult:
        if self.libraries is not None:
            self._check_machine(self.libraries)
        result = TaskResult(step_files=TaskFiles(self.kept | self.preprocessor.step_watcher.kept))
        with contextlib.closing(read_ahead(self.preprocessor, index, result.source_files)) as read:
            self._write_shards(index, read, result)
        result.kept_source_files = dict(self.preprocessor.source_watcher.kept)
        return result

    def _check_machine(self, libraries: dict[str, Any]) -> None:
        worker = f"data.executor: the worker on {socket.gethostname()}"
        if not self.folder.is_dir():
            raise WorkerError(
                f"{worker} cannot see the cache's folder {self.folder.parents[2]}. Set data.cache_dir to a folder "
                "that every worker has at the same path."
            )
        for name, wanted in libraries.items():
            found = str(getattr(sys.modules.get(name), "__version__", wanted)).partition("+")[0]
            if found != str(wanted):
                raise WorkerError(
                    f"{worker} has {name} {found} and this machine has {wanted}, so their pixels may differ. Start "
                    "the workers from the same environment."
                )

    def _write_shards(self, index: Index, read: Iterable[Sample | UnreadableError], result: TaskResult) -> None:
        writer = ShardWriter[bytes](
            self.folder, self.storage, 2 * SHARD_BYTES, lambda draft, _: result.drafts.append(draft)
        )
        for position, raw in enumerate(read):
            result.digests.append(b"")
            opened: Versions = {}
            with with_sample_key(index.keys[position]):
                try:
                    if isinstance(raw, UnreadableError):
                        raise raw
                    # Filed under the bytes that were really decoded, even if the file has changed since it was listed.
                    result.digests[position] = digest(raw)
                    result.inputs[position] = self.preprocessor.hash_inputs(index.row(position), raw)
                    record = self.preprocessor.record(raw, opened)
                except UnreadableError as error:
                    result.unreadable[position] = str(error)
                    if result.digests[position] and is_fault_of_content(error):
                        result.undecodable.append(position)
                    continue
                finally:
                    result.step_files.add(result.digests[position], opened, self.preprocessor.step_watcher.kept)
            # A small view would keep its whole decoded image alive.
            record = {name: np.array(array) if _is_view_of_larger(array) else array for name, array in record.items()}
            # Keyed by the digest, so that samples with the same content share a record.
            writer.add(filed_under := result.step_files.record_digest(result.digests[position]), record, filed_under)
        writer.flush()


def _is_view_of_larger(array: Array) -> bool:
    return isinstance(array.base, np.ndarray) and array.base.nbytes > array.nbytes


def workers_for(executor: BuildExecutor, estimate: BuildEstimate, count: int) -> int:
    """How many workers should build `count` samples; 0 to build them in this process."""
    if not estimate.survives_fork:
        return 0
    return executor.size(estimate.seconds * count, 3 * SHARD_BYTES + 4 * estimate.decoded_bytes)


def build(
    job: BuildJob, store: Store, index: Index, rows: Array, estimate: BuildEstimate, executor: BuildExecutor
) -> Generator[tuple[Array, TaskResult], None, None]:
    """Builds these rows of the index, and yields each task's rows and result once its shards are in the store."""
    workers = workers_for(executor, estimate, len(rows))
    share = min(
        len(index) / (TASKS_A_WORKER * max(1, workers)),
        max(len(rows) / max(1, workers), _LEAST_TASK_SECONDS / estimate.seconds),
    )
    size = math.ceil(
        min(share, SHARD_BYTES / max(1, estimate.record_bytes), _TASK_SECONDS / estimate.seconds, TASK_SAMPLES)
    )
    tasks = (rows[first : first + size] for first in range(0, len(rows), size))
    job = replace(job, libraries=store.recipe["libraries"]) if executor.is_external else job
    worker_check = _WorkerCheck(job, store, index) if workers and executor.reimports_modules else None
    finished = run_surviving(executor, job.run, job.preprocessor, index, tasks, workers)
    with contextlib.closing(finished), progress("caching", len(rows)) as advance:
        for task, result in finished:
            advance(len(task))
            if isinstance(result, Crash):
                yield task, TaskResult([commit_crash(result, store)], unreadable={0: result.reason})
                continue
            if worker_check:
                worker_check.check(task, result)
            _commit(result, store)
            if executor.is_external:
                _check_unopened(job.preprocessor, index, task, result)
            yield task, result


def _check_unopened(preprocessor: Preprocessor, index: Index, task: Array, result: TaskResult) -> None:
    """Raises if a file that a remote worker could not open can be read here, since on_error=skip must not drop it."""
    for at in [at for at in result.unreadable if not result.digests[at]][:1]:
        with contextlib.suppress(UnreadableError):
            preprocessor.read(index.row(int(task[at])))
            raise WorkerError(
                f"data.executor: this machine can read {index.keys[task[at]]}, but a worker cannot: "
                f"{result.unreadable[at]}. Give every worker {preprocessor.source.place()} at the same path."
            )


class _WorkerCheck:
    """Checks that workers make the same records as this process, by making a few of them again here.

    The recipe describes this process's code, and a worker that imported it anew may have other code or globals.
    """

    def __init__(self, job: BuildJob, store: Store, index: Index) -> None:
        self._job, self._store, self._index = job, store, index
        #: The shards of each task that has been compared.
        self._passed: list[list[str]] = []

    def check(self, task: Array, result: TaskResult) -> None:
        for at in result.undecodable[:1]:
            if self._made(int(task[at]), result.digests[at]):
                self._refuse(
                    f"{self._index.keys[task[at]]} can be decoded here, but not in a worker: {result.unreadable[at]}. "
                    "Workers import your modules anew, so they miss a decoder that was registered since the import. "
                    "Register it in a module that they import"
                )
        if result.drafts and len(self._passed) < _COMPARED:
            self._compare(task, result)
            self._passed.append([draft.name for draft in result.drafts])

    def _compare(self, task: Array, result: TaskResult) -> None:
        draft = result.drafts[0]
        first = map_arrays(draft.table)[0]["digest"][0]
        at = np.flatnonzero(np.array(list(map(result.step_files.record_digest, result.digests)), DIGEST) == first)[0]
        if not (made := self._made(int(task[at]), result.digests[at])):
            return
        if not agrees(self._job.preprocessor, *made, read_draft(draft, self._job.storage, 0), result.cpu):
            self._refuse(
                f"data.pipeline.{self._job.preprocessor.stage.name} gives another result for "
                f"{self._index.keys[task[at]]} in a worker than here. "
                "Workers import your modules anew, so they miss a global that was set, or see a file that was edited, "
                "since the import. Pass such a value to the step as an argument"
            )

    def _made(self, row: int, content: bytes) -> tuple[Sample, Record] | None:
        """The row as this process reads it, and its record. None if it is unreadable, or no longer has this digest."""
        with with_sample_key(self._index.keys[row]), contextlib.suppress(UnreadableError):
            raw = self._job.preprocessor.read(self._index.row(row))
            return (raw, self._job.preprocessor.record(raw)) if digest(raw) == content else None
        return None

    def _refuse(self, reason: str) -> NoReturn:
        # Only one sample of each earlier task was compared, so those shards cannot be trusted either.
        self._store.discard(itertools.chain(*self._passed))
        raise WorkerError(f"{reason}, or set data.executor=0.")


def _commit(result: TaskResult, store: Store) -> None:
    store.note_cpu(result.cpu)
    for draft in result.drafts:
        store.commit(draft)
    if result.undecodable:
        store.commit_unreadable({result.digests[at]: result.unreadable[at] for at in result.undecodable})
