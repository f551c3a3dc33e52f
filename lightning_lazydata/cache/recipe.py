"""A recipe describes everything that decides a cached record, apart from the sample's own content.

That is the storage, the codec, the source's decoding, the fields' kinds, the steps of `fixed` or `offline`, and their
libraries' versions.
"""

from collections.abc import Iterator
from typing import Any

import cv2
import PIL
import torch

from lightning_lazydata.cache.preprocess import Preprocessor
from lightning_lazydata.errors import ConfigError
from lightning_lazydata.fingerprint.fingerprinter import Fingerprinter
from lightning_lazydata.libraries.step import Step
from lightning_lazydata.storage.base import Storage
from lightning_lazydata.storage.parse import CODECS, STORAGES, name_of

#: Raise this when a change in this package changes the pixels that it caches.
PIXELS_VERSION = 1

CacheRecipe = dict[str, Any]

# A store's folder is named by the hash of its recipe, so these words may never change, nor those of `Step.takes`.
#: What a recipe holds of each of this package's storages and codecs.
_OPTIONS = {**dict.fromkeys(STORAGES | CODECS, ()), "hdf5": ("compression",), "jpeg": ("quality",)}


def recipe_of(preprocessor: Preprocessor, storage: Storage, fingerprinter: Fingerprinter | None = None) -> CacheRecipe:
    describe = fingerprinter or Fingerprinter()

    def part(value: Any) -> dict[str, Any]:
        if (name := name_of(value)) in _OPTIONS and type(value) is (STORAGES | CODECS)[name]:
            return {"name": name, **{option: describe(getattr(value, option)) for option in _OPTIONS[name]}}
        options = describe(value)
        # A class from an installed library goes by its name; a user's own keeps the description of its code.
        return {"name": name, **{k: v for k, v in options.items() if k != "class" or not isinstance(v, str)}}

    def step(one: Step) -> dict[str, Any]:
        try:
            description = describe(one.transform)
        except RecursionError as error:
            raise ConfigError(
                f"data.pipeline.{preprocessor.stage.name}.{one.name} reaches too much code or data to tell when it has "
                "changed. Install the libraries that it uses with pip into this environment, or set data/storage=none."
            ) from error
        options = description if isinstance(description, dict) else {"function": description}
        limits = {"box_limits": dict(one.box_limits)} if one.box_limits else {}
        return {**options, "takes": one.takes, **limits}

    recipe = {
        "storage": part(storage) if preprocessor.keeps_pixels else {"name": "none"},
        "codec": part(preprocessor.codec),
        "source": describe(preprocessor.source.decoding()),
        "fixed": {},
    } | {preprocessor.stage.name: {s.name: step(s) for s in preprocessor.stage.steps}}
    schema = preprocessor.stage.schema
    recipe |= {"kinds": dict(schema.declared)} if schema.declared else {}
    recipe |= {"aligned": False} if schema.images and not schema.aligned else {}
    if schema.flip_pairs and preprocessor.stage.may_mirror:
        recipe["flip_pairs"] = list(map(list, schema.flip_pairs))
    if schema.has_instances and preprocessor.stage.cuts:
        recipe["boxes"] = "follow their masks"
    libraries = {"cv2": cv2.__version__, "PIL": PIL.__version__, **describe.libraries}
    if "torchvision" in libraries:
        libraries["torch"] = torch.__version__
    # A CPU build and a CUDA build of one release compute the same pixels.
    versions = {name: version.partition("+")[0] for name, version in sorted(libraries.items())}
    return {**recipe, "libraries": {**versions, "lazydata_pixels": PIXELS_VERSION}}


def differences(old: Any, new: Any, path: str = "") -> Iterator[str]:
    """Each change between two recipes, such as `fixed.SmallestMaxSize.max_size 256 -> 320`."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        if old != new:
            is_long = path.endswith((".code", ".hash")) or len(f"{old}{new}") > 80
            yield f"{path} changed" if is_long else f"{path} {old} -> {new}"
        return
    if path in ("storage", "codec") and old["name"] != new["name"]:
        yield f"{path} {old['name']} -> {new['name']}"
        return
    if list(old) != list(new) and set(old) == set(new):
        yield f"{path} reordered"
    for key in {**old, **new}:
        inner = f"{path}.{key}" if path else key
        if key in old and key in new:
            yield from differences(old[key], new[key], inner)
        elif path != "libraries":
            yield f"{inner} {'added' if key in new else 'removed'}"
