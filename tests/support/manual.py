"""Runs a page of the manual as a reader would, and checks the output that it shows."""

import contextlib
import io
import logging
import re
import shlex
from pathlib import Path

from support.command import lazydata
from support.common import code_blocks, page_text
from support.configs import from_hydra

#: A block of code or commands, and the block of output that may follow it.
BLOCK = re.compile(r"```(python|sh)\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)


def run_page(page, until=None, **names):
    """Runs the page's blocks in order, in the working folder, up to the heading `until`. Returns their names."""
    text = page_text(page)
    for language, code, shown in BLOCK.findall(text[: text.index(f"## {until}\n")] if until else text):
        with captured() as output:
            if language == "python":
                exec(code, names)
            else:
                run_commands(code)
        assert_shown(shown, output.getvalue())
    return names


def run_commands(block):
    """Runs `lazydata`, and draws a batch with the overrides of `train.py`. Lines that need a server have own tests."""
    for line in block.splitlines():
        if "://" in line:
            continue
        if line.startswith("lazydata "):
            outcome = lazydata(*shlex.split(line)[1:])
            assert outcome.status == 0 and outcome.out, outcome
            print(outcome.out)
        elif "train.py " in line:
            dm = from_hydra(Path.cwd(), *shlex.split(line.partition("train.py ")[2]), "data.num_workers=0")
            assert len(next(iter(dm.train_dataloader()))) >= 2


@contextlib.contextmanager
def captured():
    """What is printed and logged, in one text."""
    handler, log = logging.StreamHandler(output := io.StringIO()), logging.getLogger("lightning_lazydata")
    handler.setFormatter(logging.Formatter("lazydata: %(message)s"))
    log.addHandler(handler)
    try:
        with contextlib.redirect_stdout(output):
            yield output
    finally:
        log.removeHandler(handler)


def assert_shown(shown, output):
    """The shown lines are in the output, in order. `...` stands for any text, and a decimal for any other."""
    lines = iter(output.splitlines())
    for line in filter(None, shown.splitlines()):
        pattern = re.sub(r"\d+\\\.\d+", r"[\\d.]+", re.escape(line)).replace(re.escape("..."), ".*")
        assert any(re.fullmatch(pattern, one.rstrip()) for one in lines), f"{line!r} is not in:\n{output}"


def tutorial_names():
    """Draws the tutorial's photos, and returns its `Classifier` with an untrained `model`, as other pages expect."""
    drawing, _, training, *_ = code_blocks("docs/tutorial.md")
    exec(drawing + training.partition("L.seed_everything")[0], names := {})
    return {"Classifier": names["Classifier"], "model": names["Classifier"](3)}
