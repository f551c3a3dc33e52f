"""Hydra configs, shipped as `pkg://lightning_lazydata.conf`."""

from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

# Hydra refuses to set a key that a config lacks, and advises a `+`. The pipeline `auto` has no steps, so it takes in
# this node, which lets any key through to the DataModule and its better advice. YAML cannot say that.
ConfigStore.instance().store("any", OmegaConf.create({}, flags={"struct": False}), group="lazydata_keys")

# This flag outlasts edits and merges of a node, but not its replacement. `overrides.py` finds a lost name by it.
_flagged = {key: OmegaConf.create({}, flags={"lazydata_composed": True}) for key in ("split", "pipeline")}
ConfigStore.instance().store("flagged", OmegaConf.create(_flagged), group="lazydata_flags")
