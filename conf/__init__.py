"""Hydra configs, shipped as `pkg://lightning_lazydata.conf`."""
