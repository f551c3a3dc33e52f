"""Runs first in every Python that a test starts."""

import atexit
import errno
import gc
import importlib
import os
import socket
import sys

# Collecting garbage while torch is imported, and again at exit, is a quarter of a short process's time.
gc.set_threshold(200_000)
atexit.register(gc.freeze)


def store_on_loopback(**options):
    """torch's rendezvous store listens on every interface unless it is given a socket."""
    if options["is_master"]:
        try:
            options["master_listen_fd"] = socket.create_server(("127.0.0.1", options["port"])).detach()
        except OSError as error:
            # This process's earlier store has the port, and the new one shares its server.
            if error.errno != errno.EADDRINUSE:
                raise
    return store(**options)


if "LAZYDATA_TEST_DDP" in os.environ and "resource_tracker" not in " ".join(sys.orig_argv):
    rendezvous = importlib.import_module("torch.distributed.rendezvous")
    store, rendezvous.TCPStore = rendezvous.TCPStore, store_on_loopback
