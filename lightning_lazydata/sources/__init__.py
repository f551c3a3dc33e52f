"""Sources, which list and read each kind of data. To add one, subclass `Source`."""

from lightning_lazydata.index.index import Index
from lightning_lazydata.sources.annotated.coco import Coco
from lightning_lazydata.sources.annotated.labelme import Labelme
from lightning_lazydata.sources.annotated.voc import Voc
from lightning_lazydata.sources.annotated.yolo import Yolo
from lightning_lazydata.sources.base import Source, file_stamp
from lightning_lazydata.sources.containers.arrays import Arrays
from lightning_lazydata.sources.containers.lmdb import LMDB
from lightning_lazydata.sources.containers.webdataset import WebDataset
from lightning_lazydata.sources.datasets.map_style import Dataset
from lightning_lazydata.sources.datasets.stream import Stream
from lightning_lazydata.sources.decoding.images import ImageFile
from lightning_lazydata.sources.exported import Exported
from lightning_lazydata.sources.folders.image_folder import ImageFolder
from lightning_lazydata.sources.lines.source import Lines
from lightning_lazydata.sources.paired.pairs import Pairs
from lightning_lazydata.sources.paired.segmentation import Segmentation
from lightning_lazydata.sources.table.source import Table
from lightning_lazydata.sources.videos import VideoFolder

__all__ = [
    "LMDB",
    "Arrays",
    "Coco",
    "Dataset",
    "Exported",
    "ImageFile",
    "ImageFolder",
    "Index",
    "Labelme",
    "Lines",
    "Pairs",
    "Segmentation",
    "Source",
    "Stream",
    "Table",
    "VideoFolder",
    "Voc",
    "WebDataset",
    "Yolo",
    "file_stamp",
]
