"""The CPUs, memory and disk that this process may use, and helpers for starting worker processes."""

import contextlib
import ctypes
import gc
import math
import multiprocessing
import multiprocessing.context
import os
import shutil
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import cloudpickle
import cv2
import psutil

#: The memory of a spawned worker, which imports torch again. A forked one shares its parent's pages.
SPAWNED_WORKER_BYTES = 500 << 20

_FITS_A_PIPE_BYTES = 4 << 10
_pickling = threading.local()

CGROUP, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# The files of each limit, by the controller that has them in cgroup v1. That of v2 has no name.
_CPU_LIMITS = {"": ("cpu.max",), "cpu": ("cpu.cfs_quota_us", "cpu.cfs_period_us")}
_MEMORY_LIMITS = {"": ("memory.max",), "memory": ("memory.limit_in_bytes",)}
# Windows waits on at most 63 handles at once, and a pool needs two of its own.
_MOST_ON_WINDOWS = 61
_JOB_SIGNALS = ("SIGHUP", "SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2")
# A process causes these itself, as a step with a time limit does.
_OWN_SIGNALS = ("SIGALRM", "SIGVTALRM", "SIGPROF", "SIGCHLD", "SIGCLD")


def _cgroup_limits(limits: Mapping[str, tuple[str, ...]]) -> Iterator[list[int]]:
    """The numbers of each limit that is set on this process's cgroup or on one above it, such as its job's."""
    own = {}
    with contextlib.suppress(OSError, ValueError):
        lines = (line.split(":", 2) for line in OWN_CGROUPS.read_text().splitlines())
        own = {name: path for _, names, path in lines for name in names.split(",")}
    for controller, files in limits.items():
        group = Path(own.get(controller, "").lstrip("/"))
        for folder in (CGROUP / controller / above for above in (group, *group.parents)):
            # A file is absent, or says `max` or -1, where there is no limit.
            with contextlib.suppress(OSError, ValueError):
                numbers = [int(word) for file in files for word in (folder / file).read_text().split()]
                if min(numbers) > 0:
                    yield numbers


def _cpu_quota() -> float:
    return min((math.ceil(time / period) for time, period in _cgroup_limits(_CPU_LIMITS)), default=math.inf)


def usable_cpus() -> int:
    """How many CPUs this process may use, given its affinity and the quota of its container or job."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return int(min(count, _cpu_quota()))


def cpus_for_each(ranks: int) -> int:
    """How many CPUs each of the node's ranks may use."""
    own, of_job = usable_cpus(), os.environ.get("SLURM_CPUS_ON_NODE", "")
    # Where srun has bound each task, `own` is one rank's share already, so what is divided is the job's.
    shared = int(min(int(of_job), _cpu_quota())) if of_job.isdecimal() else own
    return min(own, shared // ranks)


def usable_memory() -> int:
    """The machine's memory in bytes, or the limit of this process's container or job if that is lower."""
    return min([int(psutil.virtual_memory().total), *(limit for (limit,) in _cgroup_limits(_MEMORY_LIMITS))])


def allowed_workers(count: int) -> int:
    """As many of `count` worker processes as this system lets one pool have."""
    return min(count, _MOST_ON_WINDOWS) if sys.platform == "win32" else count


def nearest_existing(folder: Path) -> Path:
    """The folder itself if it exists, or else its closest parent that does."""
    return next(place for place in (folder, *folder.parents) if os.path.exists(place))


def free_disk(folder: Path) -> int:
    """The free bytes on the disk of a folder, which need not exist yet."""
    return shutil.disk_usage(nearest_existing(folder)).free


def can_start_workers() -> bool:
    """Whether worker processes can start: not from a daemon, nor without semaphores (Linux with no /dev/shm)."""
    try:
        multiprocessing.Lock()
    except (OSError, ImportError):
        return False
    return not multiprocessing.current_process().daemon


def process_context(context: Any) -> Any:
    """A multiprocessing context from a start method's name, None for the default, or the context itself."""
    return multiprocessing.get_context(context) if context is None or isinstance(context, str) else context


class CloudPickleMixin:
    """A mixin that pickles an object's attributes with cloudpickle.

    The object can then be sent to a spawned process even if it holds lambdas, or classes from a notebook cell.
    """

    def __getstate__(self) -> Any:
        nested, _pickling.active = getattr(_pickling, "active", False), True
        try:
            state = bytes(cloudpickle.dumps(self.__dict__))
        finally:
            _pickling.active = nested
        starting = multiprocessing.context.get_spawning_popen()
        if nested or starting is None or len(state) <= _FITS_A_PIPE_BYTES:
            return state
        # The parent writes a new process's arguments to a pipe, and hangs if they fill it after the child has died, as
        # it does in a script with no `__main__` guard. So large state goes through a pipe of its own, from a thread.
        reader, writer = multiprocessing.Pipe(duplex=False)
        weakref.finalize(starting, reader.close)
        threading.Thread(target=_send, args=(writer, state), daemon=True).start()
        return reader

    def __setstate__(self, state: Any) -> None:
        self.__dict__.update(cloudpickle.loads(state if isinstance(state, bytes) else state.recv_bytes()))


def _send(writer: Any, state: bytes) -> None:
    with contextlib.suppress(OSError), writer:
        writer.send_bytes(state)


def _parents_signals() -> list[int]:
    """The signals that a job sends to all of its processes, and that only the main one may act on.

    It may save a checkpoint and requeue itself, as Lightning does on SLURM's SIGUSR1, or be a notebook that goes on
    after Ctrl-C. A forked worker inherits its handlers, and would save its own old copy of the model.
    """
    valid = signal.valid_signals()
    return [
        one
        for name, one in signal.Signals.__members__.items()
        # Windows lists its console's events among them.
        if one in valid and (name in _JOB_SIGNALS or (name not in _OWN_SIGNALS and callable(signal.getsignal(one))))
    ]


@contextlib.contextmanager
def starting_workers(context: Any) -> Iterator[None]:
    """A context in which to start workers with this multiprocessing context. Each must call `become_worker`.

    To save memory, it returns the parent's freed heap to the system, and freezes its live objects, whose pages a
    worker's garbage collector would otherwise copy. Signals wait until a forked worker has dropped their handlers.
    """
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
    with contextlib.ExitStack() as stack:
        if not gc.get_freeze_count():
            stack.callback(gc.unfreeze)
        gc.freeze()
        if context.get_start_method() == "fork":
            before = signal.pthread_sigmask(signal.SIG_BLOCK, _parents_signals())
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        yield


def become_worker(stopped: Callable[[], bool] = lambda: False) -> None:
    """Sets up this process as a worker: it uses one thread, and exits once its parent is gone or `stopped()` holds."""
    for one in (signals := _parents_signals()):
        # Not SIG_IGN, which the programs that a step starts would inherit.
        signal.signal(one, lambda number, frame: None)
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)
    # setNumThreads(1) hangs in a forked child whose parent has used OpenCV's thread pool; 0 does not.
    cv2.setNumThreads(0)
    if frames := sys.modules.get("av.video.frame"):
        # PyAV's converter waits for threads that a fork does not copy. It would when freed too, so it is kept.
        frames.__dict__.update(_inherited=vars(frames).get("_thread_local"), _thread_local=threading.local())
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)
    parent, first_ppid = multiprocessing.parent_process(), os.getppid()

    def watch() -> None:
        # Forked siblings hold the parent's pipe open, and under forkserver the ppid is the server's: check both.
        while parent is not None and parent.is_alive() and os.getppid() == first_ppid and not stopped():
            parent.join(0.25)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
