"""Runs a Python program without the seconds that a new Python takes to import torch and Lightning.

One server imports the third-party libraries, and forks a child for each program. The child imports the package itself,
has its own `__main__`, arguments, environment and folder, and exits as any Python does. A child of multiprocessing's
fork server would not do: it is not a main process, and it shares the test's resource tracker.

A test that is about a new interpreter (what gets imported, hash seeds, an installation) uses `subprocess` instead.
"""

import atexit
import contextlib
import functools
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

if sys.platform != "win32":
    import fcntl

PRELOADED = ("lightning", "torchvision", "albumentations", "hydra", "h5py", "s3fs")


def run_python(*arguments, env=None, cwd=None, seconds=280):
    """Like `subprocess.run` of `python SCRIPT ...` or `python -c CODE ...`, with the output captured as text.

    It waits for the program and for all that the program started. After `seconds` it kills them and fails the test.
    """
    if sys.platform == "win32":
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, env=env, cwd=cwd, timeout=seconds, capture_output=True, text=True)
    arguments, server = list(map(str, arguments)), running_server()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as thread:
        stdout, stderr = Path(folder, "stdout"), Path(folder, "stderr")
        request = [arguments, dict(os.environ if env is None else env), cwd or Path.cwd(), stdout, stderr]
        print(json.dumps(request, default=str), file=server.stdin, flush=True)
        pid = int(server.stdout.readline())
        try:
            status = thread.submit(wait_for_all, server, stdout).result(seconds)
        except TimeoutError:
            raise TimeoutError(f"The program hangs, after:\n{stderr.read_text()[-6000:]}") from None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
        return subprocess.CompletedProcess(arguments, status, stdout.read_text(), stderr.read_text())


def wait_for_all(server, stdout):
    """The program's exit status, once every process that inherited its locked `stdout` has ended."""
    status = int(server.stdout.readline())
    with stdout.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
    return status


@functools.cache
def running_server():
    command = [sys.executable, "-c", "from support.programs import serve; serve()"]
    server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(server.kill)
    return server


def serve():
    """Answers each request with the child's pid, and then with its exit status."""
    for name in PRELOADED:
        importlib.import_module(name)
    for request in sys.stdin:
        if not (pid := os.fork()):
            return become_program(*json.loads(request))
        print(pid, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)


def become_program(arguments, env, cwd, stdout, stderr):
    os.setsid()
    for descriptor, path in enumerate([os.devnull, stdout, stderr]):
        with open(path, "a+") as file:
            os.dup2(file.fileno(), descriptor)
    fcntl.flock(sys.stdout, fcntl.LOCK_EX)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    if arguments[0] == "-c":
        sys.argv = ["-c", *arguments[2:]]
        exec(arguments[1], vars(sys.modules["__main__"]))
    else:
        sys.argv, sys.path[0] = arguments, str(Path(arguments[0]).resolve().parent)
        runpy.run_path(arguments[0], run_name="__main__")
