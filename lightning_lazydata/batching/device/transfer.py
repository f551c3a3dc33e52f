"""The device stage: moves each batch to the Trainer's device, runs the `batch` steps, and normalizes."""

import functools
import itertools
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch.utils.data._utils.pin_memory import pin_memory

from lightning_lazydata.batching.device.decoding import EncodedImages, Undecoded, not_jpeg
from lightning_lazydata.batching.images import ImageFormat
from lightning_lazydata.batching.output import Output
from lightning_lazydata.errors import ConfigError
from lightning_lazydata.fields.kinds import MASK
from lightning_lazydata.fields.sample import Sample
from lightning_lazydata.pipeline.batch import WHERE, BatchStage
from lightning_lazydata.pipeline.normalize import UNIT, Normalization


@functools.cache
def _copy_stream(device: torch.device) -> Any:
    """The CUDA stream for copies. All passes share it, since the allocator keeps freed memory apart by stream."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


@functools.cache
def _sender(gpu: int | None, process: int) -> ThreadPoolExecutor:
    """The one thread that sends to a GPU. With one for each pass, a decode could overlap another pass's work."""
    return ThreadPoolExecutor(1, "lazydata-send", _start_sender, (gpu,))


def _start_sender(gpu: int | None) -> None:
    # As in torch's own pinning thread: a copy would start a pool of threads, and a context on the first GPU.
    torch.set_num_threads(1)
    if gpu is not None:
        torch.cuda.set_device(gpu)


class Collated(NamedTuple):
    """A batch as the collator made it."""

    batch: Any
    #: Each sample's seed. Only `batch` steps need them.
    seeds: list[int]


class DevicePrefetcher:
    """Finishes batches on the device; CUDA gets them one ahead. `device` is None where batches stay on the CPU."""

    def __init__(
        self,
        output: Output,
        image_format: ImageFormat,
        stage: BatchStage | None,
        device: torch.device | None,
        pin: bool,
        decodes: bool = False,
    ) -> None:
        if stage and output.collate_fn is not None:
            raise _not_stacked()
        self._output, self._final, self._stage, self._pin = output, image_format, stage, pin
        self._axes = output.schema.axes
        self._device = device if output.collate_fn is None else None
        on_cuda = self._device is not None and self._device.type == "cuda"
        self._copies: Any = _copy_stream(self._device) if on_cuda else None
        normalization = image_format.normalization
        if stage and normalization:
            # Only the scaling to 0-1 comes before the stage.
            normalization = Normalization(scale=normalization.scale)
        #: The format that workers make. uint8 images are a quarter of their final size, so they travel unfinished.
        self.image_format = (Undecoded if decodes else ImageFormat)(
            normalization, image_format.channels_last, finish_later=bool(stage or self._device or decodes)
        )
        # Finishing a batch on the CPU makes new tensors, and those are what Lightning copies.
        self._pins_last = pin and self._device is None and self.image_format.finish_later

    def __call__(self, batches: Iterable[Collated]) -> Iterator[Any]:
        """Yields the finished batches, and keeps none that it has yielded."""
        # Only CUDA gains from a thread, and Apple's GPUs crash the process when two threads use them.
        if self._copies is None and not self._pin:
            yield from itertools.starmap(self._finish, itertools.starmap(self._send, batches))
            return
        # One batch ahead and in a thread, so that it is pinned and copied while the step before it runs.
        sender = _sender(self._gpu(), os.getpid())
        sent = map(lambda made: sender.submit(self._send, *made), batches)  # noqa: C417
        waiting = list(itertools.islice(sent, 1))
        try:
            while waiting:
                try:
                    waiting.extend(itertools.islice(sent, 1))
                except Exception as error:
                    # It is raised only if that batch is asked for.
                    waiting.append(Future())
                    waiting[-1].set_exception(error)
                yield self._finish(*waiting.pop(0).result())
        finally:
            for future in waiting:
                future.cancel()

    def _gpu(self) -> int | None:
        """This rank's GPU. A new thread starts on the first one."""
        if self._copies is not None:
            return int(self._copies.device_index)
        return torch.cuda.current_device() if torch.cuda.is_available() else None

    def _send(self, batch: Any, seeds: list[int]) -> tuple[Any, list[int], Any]:
        """Starts the batch's copy to the device. The last item is the CUDA event of its arrival, if there is one."""
        if self._pin and not self._pins_last:
            batch = pin_memory(batch)  # type: ignore[no-untyped-call]
        if self._copies is None:
            return self._on_device(batch), seeds, None
        with torch.cuda.stream(self._copies):
            return self._on_device(batch), seeds, self._copies.record_event()

    def _on_device(self, batch: Any) -> Any:
        decodes = isinstance(self.image_format, Undecoded)
        if decodes and "image" not in batch:
            raise not_jpeg()
        if decodes and isinstance(batch["image"], EncodedImages):
            if self._copies is not None:
                # The decoder writes on a stream of its own, into memory that the last batch's work may still read.
                self._copies.synchronize()
            batch["image"] = batch["image"].decode(self._device or torch.device("cpu"))
        return apply_to_collection(batch, torch.Tensor, self._moved) if self._device else batch

    def _moved(self, tensor: torch.Tensor) -> torch.Tensor:
        # Apple's GPUs have no float64; Lightning casts such fields, or reports them, in its own transfer.
        stays = tensor.dtype == torch.float64 and self._device is not None and self._device.type == "mps"
        return tensor if stays else tensor.to(self._device, non_blocking=self._pin)

    def _finish(self, batch: Any, seeds: list[int], arrived: Any) -> Any:
        if self._output.collate_fn is not None:
            return batch
        if arrived is not None:
            working = torch.cuda.current_stream(self._device)
            working.wait_event(arrived)
            # Or the allocator would hand this memory to the next copy while the step still reads it.
            apply_to_collection(batch, torch.Tensor, lambda tensor: tensor.is_cuda and tensor.record_stream(working))
        for name in (name for name in batch if self._output.schema.named.get(name) == MASK):
            batch[name] = apply_to_collection(batch[name], torch.Tensor, _widened)
        if self._stage:
            batch = self._through_stage(batch, self._stage, seeds)
        elif self.image_format.finish_later and "image" in batch:
            for name in batch.keys() & {"image", *self._output.schema.images}:
                batch[name] = apply_to_collection(batch[name], torch.Tensor, self._normalized)
        return self._output.format(pin_memory(batch) if self._pins_last else batch)  # type: ignore[no-untyped-call]

    def _in_memory_format(self, images: torch.Tensor) -> torch.Tensor:
        if not self._final.channels_last:
            return images.contiguous()
        channels = -1 - self._axes
        return images.movedim(channels, -1).contiguous().movedim(-1, channels)

    def _normalized(self, images: torch.Tensor) -> torch.Tensor:
        images, normalization = self._in_memory_format(images), self._final.normalization
        return normalization.on_device(images, self._axes) if normalization and images.dtype == torch.uint8 else images

    def _through_stage(self, batch: Sample, stage: BatchStage, seeds: list[int]) -> Sample:
        if "image" not in batch:
            raise ConfigError(f"{WHERE} works on images, and this data has no image. Use data.pipeline.train.")
        has_views = isinstance(batch["image"], list)
        if has_views and getattr(batch["image"][0], "ndim", 3) <= 1 + self._axes:
            raise _not_stacked()
        if has_views and stage.mixes:
            raise ConfigError(f"{WHERE} would mix several views by different shares, under one label. Use one view.")
        results = []
        for number, images in enumerate(batch["image"] if has_views else [batch["image"]]):
            given = {"image": images} | {name: batch[name] for name in self._output.schema.images if name in batch}
            floats = {name: self._in_memory_format(one).float() / _white(one.dtype) for name, one in given.items()}
            result = stage(batch | floats, [s ^ number for s in seeds])
            results.append(result | {name: self._from_floats(result[name], one.dtype) for name, one in given.items()})
        return {**results[0], "image": [result["image"] for result in results]} if has_views else results[0]

    def _from_floats(self, floats: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Finishes images in 0-1 that came to the `batch` stage in this dtype."""
        floats, white = self._in_memory_format(floats), _white(dtype)
        if not (normalization := self._final.normalization):
            return (floats if white == 1 else (floats * white).round_().clamp_(0, white)).to(dtype)
        were_uint8 = dtype == torch.uint8
        mean, std = normalization.tensors(floats, were_uint8, self._axes)
        floats = floats * (white / normalization.scale) if were_uint8 and normalization.scale else floats
        return (floats - mean).div_(std)


def _widened(masks: torch.Tensor) -> torch.Tensor:
    return masks.long() if masks.dtype == torch.uint8 else masks


def _white(dtype: torch.dtype) -> float:
    return UNIT.white(np.dtype(str(dtype).removeprefix("torch.")))


def _not_stacked() -> ConfigError:
    return ConfigError(
        f"{WHERE} needs images that are stacked into one tensor, which they are not with boxes or a collate_fn. Move "
        "its steps to data.pipeline.train."
    )
