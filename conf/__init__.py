"""Hydra configs, shipped as `pkg://lightning_lazydata.conf`."""

from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

# Hydra refuses to set a key that a config lacks, and advises a `+`. The pipeline `auto` has no steps, so it takes in
# this node, which lets any key through to the DataModule and its better advice. YAML cannot say that.
ConfigStore.instance().store("any", OmegaConf.create({}, flags={"struct": False}), group="lazydata_keys")

#: A flag on the nodes `data.split` and `data.pipeline`. It outlasts edits and merges, but not a node's replacement.
COMPOSED = "lazydata_composed"
_flagged = {key: OmegaConf.create({}, flags={COMPOSED: True}) for key in ("split", "pipeline")}
ConfigStore.instance().store("flagged", OmegaConf.create(_flagged), group="lazydata_flags")
