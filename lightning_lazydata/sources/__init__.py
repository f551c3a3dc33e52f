"""Sources: what the user has. To add one, subclass `Source`."""

from lightning_lazydata.index import Index
from lightning_lazydata.sources.arrays import Arrays
from lightning_lazydata.sources.base import Source, file_stamp
from lightning_lazydata.sources.coco import Coco
from lightning_lazydata.sources.dataset import Dataset
from lightning_lazydata.sources.decode import ImageFile
from lightning_lazydata.sources.exported import Exported
from lightning_lazydata.sources.image_folder import ImageFolder
from lightning_lazydata.sources.lines import Lines
from lightning_lazydata.sources.lmdb import LMDB
from lightning_lazydata.sources.segmentation import Segmentation
from lightning_lazydata.sources.stream import Stream
from lightning_lazydata.sources.table import Table
from lightning_lazydata.sources.voc import Voc
from lightning_lazydata.sources.webdataset import WebDataset
from lightning_lazydata.sources.yolo import Yolo

__all__ = [
    "LMDB",
    "Arrays",
    "Coco",
    "Dataset",
    "Exported",
    "ImageFile",
    "ImageFolder",
    "Index",
    "Lines",
    "Segmentation",
    "Source",
    "Stream",
    "Table",
    "Voc",
    "WebDataset",
    "Yolo",
    "file_stamp",
]
