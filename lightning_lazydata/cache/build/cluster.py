"""Runs a build on a Dask cluster. Every wait here has a time limit."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass
from typing import Any

from lightning_lazydata import config
from lightning_lazydata.errors import WorkerError, log
from lightning_lazydata.fields.sample import Array

#: How long the scheduler may be silent, and how long it may have no worker: enough for one to be restarted.
CONNECT_S, NO_WORKERS_S = 10.0, 60.0


class WorkerDiedError(WorkerError):
    """A worker process, here or on a cluster, ended in the middle of a job."""

    #: The rows of each task that was begun or queued, and is not finished.
    lost: Sequence[Array] = ()
    #: What ended it, such as a segmentation fault, if that is known.
    how: str = ""


@dataclass(frozen=True)
class DaskCluster:
    """A Dask scheduler. Only its address is kept, so a run whose cache is complete never connects."""

    address: str

    def threads(self) -> int:
        """The number of worker threads. It waits for the first worker to join."""
        with self.session() as session:
            while not (count := session.check()):
                time.sleep(0.2)
            return count

    @contextlib.contextmanager
    def session(self) -> Iterator["DaskSession"]:
        """Connects to the scheduler, and turns Dask's errors into a `WorkerError` with the remedy."""
        distributed = config.extra("distributed", "dask")
        try:
            client = distributed.Client(self.address, timeout=CONNECT_S, set_as_default=False)
        except (OSError, ValueError) as error:
            raise WorkerError(
                f"data.executor: no Dask scheduler answers at {self.address} ({error}). Start one, correct the "
                "address, or leave data.executor out to build on this machine."
            ) from error
        try:
            yield DaskSession(client, self.address)
        except distributed.KilledWorker as error:
            raise WorkerDiedError(f"Several workers of {self.address} died on the same samples.") from error
        except (CancelledError, distributed.client.ClosedClientError) as error:
            raise _lost(self.address) from error
        finally:
            with contextlib.suppress(OSError):
                client.close(CONNECT_S)


class DaskSession:
    """An open connection to a Dask scheduler."""

    def __init__(self, client: Any, address: str) -> None:
        self._client, self._address = client, address
        self._executor = client.get_executor(pure=False)
        self._no_workers_since: float | None = None

    def shared(self, content: bytes) -> Any:
        """Uploads bytes once, and returns the future to pass to tasks in their place.

        Unlike scattered data, they survive the death of the worker that holds them.
        """
        return self._client.submit(bytes, content, pure=False)

    def submit(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        future: Future[Any] = self._executor.submit(function, *args)
        return future

    def check(self) -> int:
        """Returns how many tasks can run at once. Raises if the scheduler is gone, or has long had no worker."""
        try:
            threads = sum(self._client.nthreads(callback_timeout=NO_WORKERS_S).values())
        # A client that is reconnecting has no scheduler to ask.
        except (OSError, AttributeError, RuntimeError) as error:
            raise _lost(self._address) from error
        if threads:
            self._no_workers_since = None
        elif self._no_workers_since is None:
            self._no_workers_since = time.monotonic()
            log.info("%s has no workers; giving them %.0f s to join", self._address, NO_WORKERS_S)
        elif time.monotonic() - self._no_workers_since > NO_WORKERS_S:
            raise WorkerError(
                f"data.executor: the scheduler at {self._address} has had no workers for {NO_WORKERS_S:.0f} s. "
                "Finished shards are kept. Start workers, or wait until their jobs leave the queue, and run again."
            )
        return int(threads)


def _lost(address: str) -> WorkerError:
    return WorkerError(
        f"data.executor: the scheduler at {address} was lost during the build. Finished shards are kept: start it "
        "and run again."
    )
