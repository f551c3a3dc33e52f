"""On the path of DDP tests: torch's rendezvous store listens on every interface unless it is given a socket."""

import errno
import importlib
import socket
import sys


def store_on_loopback(**options):
    if options["is_master"]:
        try:
            options["master_listen_fd"] = socket.create_server(("127.0.0.1", options["port"])).detach()
        except OSError as error:
            # This process's earlier store has the port, and the new one shares its server.
            if error.errno != errno.EADDRINUSE:
                raise
    return store(**options)


if "resource_tracker" not in " ".join(sys.orig_argv):
    rendezvous = importlib.import_module("torch.distributed.rendezvous")
    store, rendezvous.TCPStore = rendezvous.TCPStore, store_on_loopback
