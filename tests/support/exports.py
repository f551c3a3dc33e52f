"""What the tests of exports share: comparisons, an S3 server, and a proxy that drops connections."""

import contextlib
import json
import selectors
import socket
import socketserver
import struct
import threading
import warnings

import numpy as np
import torch
from support.common import noise

from lightning_lazydata import LazyDataModule, LazyDataWarning, Pipeline
from lightning_lazydata.sources import Index, Source

PLAIN = Pipeline(normalize=None)


def from_export(root, source=None, **arguments):
    """A module that is told nothing of the pipeline, the split or the storage."""
    defaults = {"batch_size": 8, "num_workers": 0}
    return LazyDataModule({"name": "exported", "root": root, **(source or {})}, **(defaults | arguments))


def everything(dm):
    """Two epochs of training, and each other split's batches and keys."""
    dm.prepare_data()
    dm.setup("fit")
    splits = list(dm.module_state.prepared().splits.rows)
    found = {name: [list(dm.keys(name)), list(dm.dataloader(name))] for name in splits}
    return {**found, "epochs": [list(dm.train_dataloader()) for _ in range(2)], "classes": dm.classes}


def assert_equal(one, other):
    """As `assert_same`, for batches that also hold text."""
    assert type(one) is type(other)
    if isinstance(one, dict):
        assert one.keys() == other.keys()
        one, other = list(one.values()), [other[key] for key in one]
    if isinstance(one, list | tuple):
        for pair in zip(one, other, strict=True):
            assert_equal(*pair)
    elif isinstance(one, torch.Tensor):
        assert one.dtype == other.dtype
        assert torch.equal(one, other)
    else:
        assert one == other


@contextlib.contextmanager
def quietly():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", LazyDataWarning)
        yield


def edit_manifest(folder, **changes):
    file = folder / "export.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def manifest(folder):
    return json.loads((folder / "export.json").read_text())


class Noise(Source):
    """Images of 192 bytes in three classes."""

    def __init__(self, count, seed=0):
        self.count, self.seed = count, seed

    def scan(self):
        return Index([f"{n:05d}" for n in range(self.count)], labels=np.arange(self.count) % 3, classes=list("abc"))

    def read(self, row):
        return {"image": noise([self.seed, int(row["key"])], 8, 8)}


class Proxy(socketserver.ThreadingTCPServer):
    """Stands before a server on loopback. Of the requests that hold `about`, the next few meet the `faults` in turn.

    A fault is `reset` (before any answer), `cut` (in the middle of the body) or `flip` (one byte of the body).
    """

    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.target, self.about, self.faults, self.requests = port, b"", [], []
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def fault_for(self, chunk):
        line = chunk.partition(b"\r\n")[0]
        if not line.endswith(b" HTTP/1.1"):
            return None
        with self.lock:
            self.requests.append(line.decode())
            return self.faults.pop(0) if self.faults and self.about in line else None


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        client, fault, answer = self.request, None, b""
        with (
            contextlib.suppress(OSError),
            socket.create_connection(("127.0.0.1", self.server.target)) as server,
            selectors.DefaultSelector() as ready,
        ):
            for side in (client, server):
                side.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                ready.register(side, selectors.EVENT_READ)
            while chunk := (side := ready.select()[0][0].fileobj).recv(1 << 16):
                if side is client:
                    if (fault := fault or self.server.fault_for(chunk)) == "reset":
                        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                        return
                    server.sendall(chunk)
                elif not fault:
                    client.sendall(chunk)
                elif len((answer := answer + chunk).partition(b"\r\n\r\n")[2]) > 100:
                    if fault == "cut":
                        client.sendall(answer[:-50])
                        return
                    client.sendall(answer[:-1] + bytes([answer[-1] ^ 1]))
                    fault, answer = None, b""
