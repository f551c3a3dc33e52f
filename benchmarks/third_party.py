"""The fastest loaders that can be installed. Each is optional, and is imported only when it runs."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import albumentations as A
import cv2
import numpy as np
from baselines import Baseline, Memmap, decode, jpeg
from recipes import BATCH


class FFCV(Baseline):
    """FFCV's loader, on its own .beton file."""

    needs = "ffcv"

    def write(self, folder: Path, images: np.ndarray, labels: np.ndarray) -> None:
        from ffcv.fields import IntField, RGBImageField
        from ffcv.writer import DatasetWriter

        image = RGBImageField(write_mode="jpg" if self.codec == "jpeg" else "raw", jpeg_quality=90)
        writer = DatasetWriter(str(folder / "photos.beton"), {"image": image, "label": IntField()}, num_workers=2)
        writer.from_indexed_dataset(list(zip(images, labels.tolist(), strict=True)))

    def loader(self, folder: Path, workers: int) -> Iterable[Any]:
        from ffcv import transforms
        from ffcv.fields.decoders import IntDecoder, RandomResizedCropRGBImageDecoder
        from ffcv.loader import Loader, OrderOption

        # FFCV has no plain random crop. With one scale and ratio, its resized crop is one, and the resize is a copy.
        area = (self.recipe.size / self.recipe.stored) ** 2
        ranges = {"scale": (area, area), "ratio": (1.0, 1.0)} if self.recipe.crop == "plain" else {}
        crop = RandomResizedCropRGBImageDecoder((self.recipe.size, self.recipe.size), **ranges)
        pipelines = {
            "image": [crop, *[transforms.RandomHorizontalFlip()] * self.recipe.flip, transforms.ToTensor()],
            "label": [IntDecoder(), transforms.ToTensor()],
        }
        file = str(folder / "photos.beton")
        return Loader(
            file, BATCH, workers, os_cache=True, order=OrderOption.RANDOM, drop_last=False, pipelines=pipelines
        )


class LitData(Baseline):
    """LitData's streaming loader, on chunks of JPEGs."""

    needs = "litdata"

    def write(self, folder: Path, images: np.ndarray, labels: np.ndarray) -> None:
        from litdata.streaming import Cache

        chunks = Cache(str(folder), chunk_bytes="64MB")
        for position, row in enumerate(np.random.default_rng(0).permutation(len(images))):
            chunks[position] = jpeg(images[row]), int(labels[row])
        chunks.done()
        chunks.merge()

    def loader(self, folder: Path, workers: int) -> Iterable[Any]:
        from litdata import StreamingDataLoader, StreamingDataset

        cv2.setNumThreads(0)
        augment = A.Compose(self.recipe.steps())
        dataset = StreamingDataset(
            str(folder), shuffle=True, transform=lambda record: (augment(image=decode(record[0]))["image"], record[1])
        )
        return StreamingDataLoader(dataset, batch_size=BATCH, num_workers=workers, persistent_workers=True)


class DALI(Baseline):
    """DALI's CPU pipeline, which decodes only the part of a JPEG that the crop needs."""

    needs = "nvidia.dali"

    def write(self, folder: Path, images: np.ndarray, labels: np.ndarray) -> None:
        for row, (image, label) in enumerate(zip(images, labels, strict=True)):
            (folder / f"{label:03d}").mkdir(exist_ok=True)
            (folder / f"{label:03d}" / f"{row}.jpg").write_bytes(jpeg(image))

    def loader(self, folder: Path, workers: int) -> Iterable[Any]:
        from nvidia.dali import fn, pipeline_def

        @pipeline_def(batch_size=BATCH, num_threads=workers, device_id=None)
        def steps() -> Any:
            files, labels = fn.readers.file(
                file_root=str(folder), shuffle_after_epoch=True, pad_last_batch=True, name="r"
            )
            crops = fn.decoders.image_random_crop(files, device="cpu", random_area=[0.08, 1.0])
            resized = fn.resize(crops, size=[self.recipe.size] * 2, antialias=False)
            return fn.flip(resized, horizontal=fn.random.coin_flip()), labels

        self._pipeline = steps()
        self._pipeline.build()
        return self

    def __iter__(self) -> Iterator[Any]:
        for left in range(self._pipeline.epoch_size("r"), 0, -BATCH):
            yield [output.as_array()[:left] for output in self._pipeline.run()]


class DALIOnMemmap(Memmap):
    """DALI's CPU pipeline on raw images, with its own versions of a published recipe's steps."""

    needs = "nvidia.dali"

    def loader(self, folder: Path, workers: int) -> Iterable[Any]:
        from nvidia.dali import fn, pipeline_def, types
        from nvidia.dali.auto_aug.rand_augment import rand_augment

        self.folder, self.labels = folder, np.load(folder / "labels.npy")
        images, name, size = self.open(), self.recipe.name, [self.recipe.size] * 2

        def batches() -> Iterator[Any]:
            order = np.random.default_rng().permutation(len(images))
            for rows in np.split(order, range(BATCH, len(order), BATCH)):
                yield [images[row] for row in rows], self.labels[rows, None]

        @pipeline_def(batch_size=BATCH, num_threads=workers, device_id=None, enable_conditionals=True)
        def steps() -> Any:
            image, labels = fn.external_source(batches, 2, cycle="quiet", layout=["HWC", ""])
            image = fn.random_resized_crop(image, size=size, antialias=name != "colour")
            image = fn.flip(image, horizontal=fn.random.coin_flip())
            if name == "randaugment":
                image = rand_augment(image, n=2, m=9, shape=size, interp_type=types.INTERP_NN)
            if name == "colour":
                if fn.random.coin_flip(probability=0.8):
                    factors = {
                        key: fn.random.uniform(range=[0.8, 1.2]) for key in ("brightness", "contrast", "saturation")
                    }
                    image = fn.color_twist(image, hue=fn.random.uniform(range=[-180, 180]), **factors)
                if fn.random.coin_flip(probability=0.2):
                    image = fn.saturation(image, saturation=0)
                if fn.random.coin_flip():
                    image = fn.gaussian_blur(image, sigma=fn.random.uniform(range=[0.5, 3]))
            return image, labels

        self._pipeline = steps()
        self._pipeline.build()
        return self

    def __iter__(self) -> Iterator[Any]:
        for _ in range(0, len(self.labels), BATCH):
            yield [output.as_array() for output in self._pipeline.run()]
