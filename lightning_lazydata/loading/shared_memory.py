"""Shared buffers that workers write batches into, again and again.

Fresh shared memory costs over ten times as much to write as reused memory, so a worker keeps a few buffers and lends
them. Only a buffer's number crosses the queue; the buffer returns when the last tensor on it is freed.
"""

import contextlib
import functools
import io
import math
import os
import pickle
import shutil
import sys
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_lazydata import system
from lightning_lazydata.batching.allocator import Allocator
from lightning_lazydata.fields.sample import Array

_ALIGNMENT = 64
# Smaller arrays are copied through the pipe, so that keeping a batch's labels keeps no buffer.
_SMALL_BYTES = 16 << 10
# A tensor this many times smaller than its batch's largest is copied out on arrival, for the same reason.
_SMALL_SHARE = 16
_SHM, _SHM_RESERVE = "/dev/shm", 4 << 20
_TOO_SMALL = (
    "Shared memory (/dev/shm) is too small for the batches in flight, so some take a slower way. Give it more, as with "
    "docker run --shm-size=8g, or lower data.num_workers or data.batch_size."
)
_CANNOT_PASS = (
    "Workers cannot pass on shared memory ({}), so batches take a slower way. It goes through a socket in the "
    "temporary folder: set TMPDIR to a short path that can be written, such as /tmp, and check ulimit -n."
)


class _PickledBuffer:
    """A shared buffer on its way to the receiver, where it unpickles as a tensor.

    It is pickled at once: the queue drops a message that it fails to pickle, and the receiver would wait for ever.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self._pickled = bytes(ForkingPickler.dumps(tensor))

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._pickled,)


@dataclass(frozen=True)
class Loan:
    """The shared buffers that a worker's task wrote into, and lends to the main process."""

    slots: list[int]
    #: Those that the receiver has not seen yet.
    fresh: dict[int, Any]
    #: Why some of the task's arrays could not be put in shared memory.
    trouble: str | None
    #: The bytes of its large arrays.
    size: int


class Packed(NamedTuple):
    """A pickled batch, and the bytes of its largest tensor."""

    pickled: bytes
    largest: int


class SharedAllocator(Allocator):
    """Allocates in one worker's shared buffers. `lent` has a byte for every worker's slots; its own are `slots`."""

    def __init__(self, lent: Any, slots: range, most_bytes: int) -> None:
        self._lent, self._slots, self._most_bytes = lent, slots, most_bytes
        self._buffers: dict[int, Array] = {}
        self._largest_task = 0
        self._begin()

    def _begin(self) -> None:
        self._taken: list[int] = []
        self._fresh: dict[int, _PickledBuffer] = {}
        self._offset = self._task_bytes = 0
        self._trouble: str | None = None

    def end_task(self) -> Loan:
        loan = Loan(self._taken, self._fresh, self._trouble, self._task_bytes)
        self._largest_task = max(self._largest_task, self._task_bytes)
        self._begin()
        return loan

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size < _SMALL_BYTES:
            return np.empty(shape, dtype)
        padded = size + -size % _ALIGNMENT
        # One buffer for the whole task if it is like those before it; else buffers that double in size.
        wanted = max(padded, self._task_bytes, self._largest_task - self._task_bytes)
        self._task_bytes += padded
        fits = self._taken and self._offset + size <= len(self._buffers[self._taken[-1]])
        if not (fits or self._take(wanted) or (wanted > padded and self._take(padded))):
            return np.empty(shape, dtype)
        self._offset += padded
        return np.ndarray(shape, dtype, self._buffers[self._taken[-1]], self._offset - padded)

    def _take(self, size: int) -> bool:
        free = sorted(
            (slot for slot in self._buffers if not self._lent[slot]), key=lambda slot: len(self._buffers[slot])
        )
        slot = next((slot for slot in free if len(self._buffers[slot]) >= size), None)
        if slot is None:
            slot = free[-1] if free else next((slot for slot in self._slots if slot not in self._buffers), None)
            if slot is None or not self._allocate(slot, size + size // 8 if free else size):
                return False
        self._lent[slot], self._offset = 1, 0
        self._taken.append(slot)
        return True

    def _allocate(self, slot: int, size: int) -> bool:
        if sum(len(buffer) for other, buffer in self._buffers.items() if other != slot) + size > self._most_bytes:
            return False
        try:
            if os.path.isdir(_SHM) and shutil.disk_usage(_SHM).free < size + _SHM_RESERVE:
                raise RuntimeError("no room")
            tensor = torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage._new_shared(size))  # type: ignore[no-untyped-call]  # noqa: SLF001
            self._fresh[slot], self._buffers[slot] = _PickledBuffer(tensor), tensor.numpy()
            return True
        except RuntimeError:
            self._trouble = _TOO_SMALL
        except OSError as error:
            # No further try, as each would leak a descriptor.
            self._trouble, self._most_bytes = _CANNOT_PASS.format(error.strerror or error), 0
        return False

    def _place(self, array: Array) -> tuple[Any, ...] | None:
        for slot in self._taken:
            if 0 <= (offset := array.ctypes.data - self._buffers[slot].ctypes.data) < len(self._buffers[slot]):
                return slot, array.shape, array.dtype, offset, array.strides
        return None

    def dumps(self, batch: Any) -> Packed:
        """The batch as bytes, in which a tensor is a place in a buffer or, failing that, its own values."""
        file = io.BytesIO()
        (packer := _Packer(file, self)).dump(batch)
        return Packed(file.getvalue(), packer.largest)

    def reference(self, array: Array) -> tuple[Any, ...]:
        """The array's place in a buffer, into which it is copied if need be. With no room, the array itself."""
        if place := self._place(array):
            return place
        # Sent as torch sends it, each tensor would hold a file descriptor. Its axes go in memory order, which keeps
        # channels-last images so.
        axes = np.argsort([-stride for stride in array.strides], kind="stable")
        dense, back = array.transpose(axes), np.argsort(axes).tolist()
        if self._place(moved := self.empty(dense.shape, dense.dtype)):
            moved[...] = dense
            return self.reference(moved.transpose(back))
        return np.asarray(dense, order="C"), back


def _from_main(name: str) -> Any:
    return functools.reduce(getattr, name.split("."), sys.modules["__main__"])


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, allocator: SharedAllocator) -> None:
        super().__init__(file, protocol=5)
        self._allocator, self.largest = allocator, 0

    def persistent_id(self, value: Any) -> Any:
        if type(value) is not torch.Tensor:
            return None
        try:
            array = value.numpy()
        except (TypeError, RuntimeError):
            return None
        self.largest = max(self.largest, array.nbytes)
        return self._allocator.reference(array)

    def reducer_override(self, value: Any) -> Any:
        # A spawned worker has only a copy of a class from a script or a notebook cell. The receiver has the original.
        named = isinstance(value, type | types.FunctionType) and "<" not in value.__qualname__
        if named and value.__module__ == "__main__":
            return _from_main, (value.__qualname__,)
        return NotImplemented


def _adopt(buffer: torch.Tensor) -> Array:
    """A worker's buffer, mapped so that it holds no file descriptor for as long as a batch on it is kept."""
    if sys.platform == "linux":
        with contextlib.suppress(RuntimeError):
            path = f"/proc/self/fd/{buffer.untyped_storage()._get_shared_fd()}"  # type: ignore[attr-defined]  # noqa: SLF001
            return torch.from_file(path, shared=True, size=len(buffer), dtype=torch.uint8).numpy()
    return buffer.numpy()


class Lease:
    """The receiver's hold on a task's buffers, which go back to the worker when it is freed."""

    def __init__(self, lent: Any, buffers: dict[int, Array]) -> None:
        self._lent, self._buffers, self._pid = lent, buffers, os.getpid()

    def loads(self, packed: Packed) -> Any:
        return _Unpacker(packed, self).load()

    def tensor(
        self, slot: int, shape: tuple[int, ...], dtype: Any, offset: int, strides: tuple[int, ...]
    ) -> torch.Tensor:
        # Every view of the tensor keeps this array alive, and nothing else refers to it. A finalizer on the tensor
        # itself would fire while a slice of it was still in use.
        array = np.ndarray(shape, dtype, self._buffers[slot], offset, strides)
        weakref.finalize(array, id, self).atexit = False
        return torch.from_numpy(array)

    def __del__(self, getpid: Any = os.getpid) -> None:
        # A forked child has a copy of this object, but no say over the buffers.
        if getpid() == self._pid:
            for slot in self._buffers:
                self._lent[slot] = 0


class SharedSlots:
    """A flag for each of a loader's buffers that says whether it is lent. Every worker has `each` buffers."""

    def __init__(self, context: Any, workers: int, each: int, ranks_on_node: int) -> None:
        self._lent, self._each = context.RawArray("b", workers * each), each
        self._most_bytes = system.usable_memory() // (4 * workers * ranks_on_node)

    def allocator(self, worker: int) -> SharedAllocator:
        return SharedAllocator(self._lent, range(worker * self._each, (worker + 1) * self._each), self._most_bytes)

    def lease(self, loan: Loan, seen: dict[int, Array], warn: Callable[[str], None]) -> Lease:
        """Takes a hold on a loan's buffers. `seen` has those that are mapped already, and gains the new ones."""
        if loan.trouble:
            warn(loan.trouble)
        seen |= {slot: _adopt(tensor) for slot, tensor in loan.fresh.items()}
        return Lease(self._lent, {slot: seen[slot] for slot in loan.slots})


class _Unpacker(pickle.Unpickler):
    def __init__(self, packed: Packed, lease: Lease) -> None:
        super().__init__(io.BytesIO(packed.pickled))
        self._lease, self._largest = lease, packed.largest

    def persistent_load(self, reference: tuple[Any, ...]) -> torch.Tensor:
        if isinstance(reference[0], np.ndarray):
            return torch.from_numpy(reference[0].transpose(reference[1]))
        tensor = self._lease.tensor(*reference)
        return tensor.clone() if tensor.nbytes * _SMALL_SHARE < self._largest else tensor
