"""All that the package knows of albumentations, torchvision, timm and Kornia.

The rest of the package asks through this folder's modules, and never through its subfolders. `interface.py` gives a
step's traits, its library's call and its rule.
"""

import contextlib
import importlib.metadata

from lightning_lazydata.errors import MissingExtraError

_RELEASE = "2.0.8"


def _check_albumentations() -> None:
    """Raises if `import albumentations` gives its successor. That comes before our imports, which may fail on it."""
    for successor in importlib.metadata.distributions(name="albumentationsx"):
        with contextlib.suppress(ImportError):
            if importlib.import_module("albumentations").__version__ == _RELEASE:
                return
        raise MissingExtraError(
            f"AlbumentationsX {successor.version} is installed under the import name albumentations, and this package "
            f"needs albumentations {_RELEASE}. Run: pip uninstall albumentationsx, and then: pip install "
            f"--force-reinstall albumentations=={_RELEASE}"
        )


_check_albumentations()
