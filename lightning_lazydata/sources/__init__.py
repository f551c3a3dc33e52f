"""Sources: what the user has. To add one, subclass `Source`."""

from lightning_lazydata.index import Index
from lightning_lazydata.sources.base import Source, file_stamp
from lightning_lazydata.sources.decode import ImageFile
from lightning_lazydata.sources.image_folder import ImageFolder

__all__ = ["ImageFile", "ImageFolder", "Index", "Source", "file_stamp"]
