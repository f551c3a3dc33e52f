"""Users' code is known by what it does: any change to that is seen, and nothing else is."""

import importlib
import os
import re
import subprocess
import sys

import pytest

from lightning_lazydata import Tokenize, storage
from lightning_lazydata.files.atomic import hash_of
from lightning_lazydata.fingerprint.fingerprinter import Fingerprinter

IMPORTS = """
import argparse, collections, dataclasses, enum, functools, random, re, typing
import albumentations as A, cv2, numpy as np, omegaconf, torch
"""

# Each defines `step`, with one choice or the other in place of the @@.
CHANGES = {
    "constant": ("step = lambda s: s * @@", "2", "3"),
    "int or float": ("step = lambda s: s * @@", "2", "2.0"),
    "operator": ("step = lambda s: s @@ 2", "+", "-"),
    "library function": ("step = lambda s: np.@@(s)", "fliplr", "flipud"),
    "keyword": ("step = lambda s: cv2.resize(s, None, @@=2)", "fx", "fy"),
    "argument order": ("def sub(@@): return a - b\nstep = lambda s: sub(s, 1)", "a, b", "b, a"),
    "default": ("def step(s, k=@@): return s * k", "2", "3"),
    "keyword default": ("def step(s, *, k=@@): return s * k", "2", "3"),
    "closure": ("step = (lambda k: lambda s: s * k)(@@)", "2", "3"),
    "global": ("K = @@\nstep = lambda s: [x * K for x in s]", "2", "3"),
    "helper": ("def a(s): return s + @@\ndef b(s): return a(s)\nstep = lambda s: b(s)", "2", "3"),
    "recursion": ("def step(s, n=3): return step(s + @@, n - 1) if n else s", "2", "3"),
    "array": ("T = np.zeros(5000); T[2500] = @@\nstep = lambda s: T[s]", "2", "3"),
    "frompyfunc": ("f = np.frompyfunc(lambda x: x * @@, 1, 1)\nstep = lambda s: f(s)", "2", "3"),
    "setter": ("class C:\n k = property(lambda c: 1, lambda c, v: v * @@)\nstep = C()", "2", "3"),
    "__new__": ("class C:\n def __new__(cls, s): return s * @@\nstep = lambda s: C(s)", "2", "3"),
    "__class_getitem__": ("class C:\n def __class_getitem__(c, s): return s * @@\nstep = lambda s: C[s]", "2", "3"),
    "cached special method": ("class C:\n __getitem__ = functools.cache(lambda c, s: @@)\nstep = C()", "2", "3"),
    "metaclass": ("class M(type):\n def __call__(c, s): return s * @@\nclass step(metaclass=M): pass", "2", "3"),
    "pickled by name": ("class C:\n k = @@\n def __reduce__(self): return 'step'\nstep = C()", "2", "3"),
    "globals()": ("def by(s): return s * @@\nstep = lambda s: globals()[s.name](s)", "2", "3"),
    "eval": ("size = @@\nstep = lambda s: eval('s * size')", "2", "3"),
    "bound builtin": ("take = np.full(3, @@).take\nstep = lambda s: take(s)", "2", "3"),
    "method of a global": ("T = {1: @@}\nstep = lambda s: T.get(s)", "2", "3"),
    "large dict": ("T = {n: n for n in range(9000)} | {7: @@}\nstep = lambda s: T[s]", "2", "3"),
    "set": ("S = {'a', 'b', 'c', @@}\nstep = lambda s: s in S or s in {'x', 'y', 'z'}", "'d'", "'e'"),
    "pattern": ("P = re.compile(@@)\nstep = lambda s: P.match(s)", "'a'", "'b'"),
    "partial": ("step = functools.partial(np.rot90, k=@@)", "1", "2"),
    "cached": ("f = functools.cache(lambda n: n * @@)\nstep = lambda s: f(s)", "2", "3"),
    "decorated": ("step = torch.no_grad()(lambda s: s * @@)", "2", "3"),
    "attribute": ("class C:\n def __call__(self, s): return s * self.k\nstep = C(); step.k = @@", "2", "3"),
    "inherited": ("class B:\n def f(self): return @@\nclass C(B): pass\nstep = C()", "2", "3"),
    "static call": ("class C:\n __call__ = staticmethod(lambda s: s * @@)\nstep = C()", "2", "3"),
    "list subclass": ("class C(list):\n def __call__(self, s): return s * @@\nstep = C([1])", "2", "3"),
    "slots": ("@dataclasses.dataclass(slots=True)\nclass C:\n k: int = 0\nstep = C(@@)", "2", "3"),
    "named tuple": ("class C(typing.NamedTuple):\n k: int\nstep = C(@@)", "2", "3"),
    "enum": ("E = enum.Enum('E', {'A': @@})\nstep = lambda s: s * E.A.value", "2", "3"),
    "enum's method": ("class E(enum.Enum):\n A = 1\n def f(self, s): return s * @@\nstep = [E.A]", "2", "3"),
    "default factory": ("T = collections.defaultdict(lambda: @@)\nstep = lambda s: T[s]", "2", "3"),
    "mask": ("T = np.ma.array([1, 2], mask=[0, @@])\nstep = lambda s: T", "0", "1"),
    "TorchScript": ("f = torch.jit.CompilationUnit('def f(x): return x * @@\\n').f\nstep = lambda s: f(s)", "2", "3"),
    "TorchScript's helper": (
        "f = torch.jit.CompilationUnit('def g(x): return x * @@\\ndef f(x): return g(x)\\n').f\nstep = lambda s: f(s)",
        "2",
        "3",
    ),
    "traced tensor": ("T = torch.full([99], @@)\nstep = torch.jit.trace(lambda x: x * T, torch.ones(99))", "2", "3"),
    "traced weights": (
        "m = torch.nn.Linear(1, 1, False); m.weight.data.fill_(@@)\n"
        "step = torch.jit.trace(torch.nn.Sequential(m), torch.ones(1))",
        "2",
        "3",
    ),
    "scripted part": ("step = torch.jit.script(torch.nn.Sequential(torch.nn.Hardtanh(0.0, @@)))", "2.0", "3.0"),
    "enum's attribute": (
        "class E(enum.Enum):\n A = 1\n def __init__(self, _): self.top = @@\nstep = [E.A]",
        "2",
        "3",
    ),
    "subclass's seed": (
        "class C(A.ImageOnlyTransform):\n def apply(self, x, **_): return x * self.seed\nstep = C(p=1); step.seed = @@",
        "2",
        "3",
    ),
    "unpicklable": ("class C:\n def __reduce__(self): raise TypeError\nstep = C(); step.k = @@", "2", "3"),
    "weights": ("step = torch.nn.Linear(1, 1, bias=False); step.weight.data.fill_(@@)", "2", "3"),
    "member": ("a = argparse.Namespace(size=@@)\nstep = lambda s: s * a.size", "2", "3"),
    "whole object": ("a = argparse.Namespace(size=1, k=@@)\nstep = lambda s: (a.size, vars(a))", "2", "3"),
    "interpolation": ("c = omegaconf.OmegaConf.create({'n': @@, 'a': {'k': '${n}'}}).a\nstep = lambda s: c", "2", "3"),
    "A.Lambda": ("def f(x, **_): return x * @@\nstep = A.Lambda(image=f)", "2", "3"),
    "subclass": ("class C(A.ImageOnlyTransform):\n def apply(self, x, **_): return x * @@\nstep = C(p=1)", "2", "3"),
    "subclass with a schema": (
        "class C(A.Blur):\n class InitSchema(A.Blur.InitSchema): pass\n"
        " def __init__(self, blur_limit=3, p=1): super().__init__(blur_limit, p); self.k = @@\nstep = C()",
        "2",
        "3",
    ),
}
NO_CHANGES = {
    "comment and place": ("@@def step(s):\n return s", "", "\n\n# note\n"),
    "docstring": ("def step(s):\n @@\n return s * 2", "'One.'", "'Two.'"),
    "unused global": ("K = @@\nstep = lambda s: s", "2", "3"),
    "other argument": ("a = argparse.Namespace(size=2, lr=@@)\nstep = lambda s: s * a.size", "2", "3"),
    "other key": ("c = {'size': 2, 'lr': @@}\nstep = lambda s: s * c['size']", "2", "3"),
    "rest of a config": ("c = omegaconf.OmegaConf.create({'lr': @@, 'a': {'k': 1}}).a\nstep = lambda s: c", "2", "3"),
    "model around a lambda": (
        "class M(torch.nn.Linear):\n def step(self): return lambda s: s * self.in_features\n"
        "m = M(2, 2); m.bias.data.fill_(@@); step = m.step()",
        "2",
        "3",
    ),
    "list that is only added to": ("seen = [0] * @@\nstep = lambda s: seen.append(1) or s", "2", "3"),
    "Compose's seed": ("class C(A.ImageOnlyTransform): pass\nA.Compose([step := C(p=1)], seed=@@)", "2", "None"),
    "TorchScript's place": ("step = torch.jit.CompilationUnit('@@def f(x): return x * 2\\n').f", "", "\\n\\n"),
    "a method named eval": ("K = @@\nstep = lambda s: s.eval()", "2", "3"),
    "library imported by name": ("import importlib\nK = @@\nstep = lambda s: importlib.import_module('cv2')", "2", "3"),
    "notebook's history": ("In = [@@]; _i1 = _ = @@\nstep = lambda s: globals()[s]", "2", "3"),
    "generator's state": ("r = random.Random(@@)\nstep = lambda s: r.uniform(1, 1)", "2", "3"),
}


def in_a_cell(source, choice):
    """As in a notebook: no file, and a new name for each cell."""
    namespace = {"__name__": "__main__"}
    exec(IMPORTS, namespace)
    exec(compile(source.replace("@@", choice), f"<cell {os.urandom(4).hex()}>", "exec"), namespace)
    return hash_of(Fingerprinter()(namespace["step"]))


def all_fingerprints():
    return {name: in_a_cell(source, one) for name, (source, one, _) in (CHANGES | NO_CHANGES).items()}


@pytest.mark.parametrize(("source", "one", "other"), CHANGES.values(), ids=CHANGES)
def test_a_change_is_seen(source, one, other):
    assert in_a_cell(source, one) == in_a_cell(source, one) != in_a_cell(source, other)


@pytest.mark.parametrize(("source", "one", "other"), NO_CHANGES.values(), ids=NO_CHANGES)
def test_what_cannot_matter_is_not_seen(source, one, other):
    assert in_a_cell(source, one) == in_a_cell(source, other)


@pytest.mark.parametrize(
    "source",
    [
        "import my_steps\nstep = lambda s: my_steps.scale(s)",
        "from my_steps import scale as step",
        "def step(s):\n from my_steps import scale\n return scale(s)",
        "def step(s):\n import my_steps\n return my_steps.scale(s)",
        "def step(s):\n import my_steps as m, os\n return [m.scale(x) for x in s], os",
    ],
)
def test_of_a_users_module_only_what_is_used_counts(source, tmp_path, monkeypatch):
    def fingerprint(factor, unrelated):
        (folder := tmp_path / f"{factor}{unrelated}").mkdir()
        (folder / "my_steps.py").write_text(f"LR = {unrelated}\ndef scale(s): return s * {factor}")
        monkeypatch.syspath_prepend(folder)
        importlib.invalidate_caches()
        try:
            return in_a_cell(source, "")
        finally:
            del sys.modules["my_steps"]

    assert fingerprint(2, 0) == fingerprint(2, 1) != fingerprint(3, 0)


@pytest.mark.parametrize(
    "source",
    [
        "import own.config as c\nstep = lambda s: (lambda s, settings: settings.SIZE)(s, c)",
        "import own.config\ndef shrink(s, c): return c.SIZE\nstep = lambda s: shrink(s, own.config)",
        "from own import config\ndef step(s, c=config): return c.SIZE",
        "from own import config\nstep = functools.partial(lambda s, c: c.SIZE, c=config)",
        "from own import config\nclass C: pass\nstep = C(); step.config = config",
        "from own import config\nstep = lambda s: getattr(config, s.name)",
        "def step(s):\n from own import config\n return getattr(config, s.name)",
        "def step(s):\n import own.config as c\n return [getattr(c, name) for name in s]",
        "import importlib\nstep = lambda s: importlib.import_module('own.config').SIZE",
        "from importlib import import_module\nstep = lambda s: import_module(f'own.{s}').SIZE",
        "def step(s):\n import importlib\n return importlib.import_module('.config', 'own').SIZE",
        "step = functools.partial(lambda s, name: __import__(name).config.SIZE, name='own.config')",
        "import sys, own.config\nstep = lambda s: sys.modules['own.config'].SIZE",
    ],
)
def test_a_module_that_cannot_be_followed_counts_whole(source, tmp_path, monkeypatch):
    def fingerprint(size, comment=""):
        (folder := tmp_path / os.urandom(4).hex() / "own").mkdir(parents=True)
        (folder / "__init__.py").touch()
        (folder / "config.py").write_text(f"{comment}from .sizes import SIZE")
        (folder / "sizes.py").write_text(f"SIZE = {size}")
        monkeypatch.syspath_prepend(folder.parent)
        try:
            return in_a_cell(source, "")
        finally:
            for name in ("own", "own.config", "own.sizes"):
                sys.modules.pop(name, None)

    assert fingerprint(2) == fingerprint(2, "# note\n") != fingerprint(3)


def test_the_libraries_that_code_leans_on_are_gathered():
    def step(sample):
        import scipy.ndimage

        return scipy.ndimage.zoom(sample, 2)

    (describe := Fingerprinter())(step)
    assert describe.libraries == {"scipy": importlib.import_module("scipy").__version__}


@pytest.mark.parametrize("decorator", ["njit", "vectorize(['int64(int64)'])"])
def test_a_numba_helper_counts_by_its_code(decorator):
    pytest.importorskip("numba")
    source = f"import numba\n@numba.{decorator}\ndef f(x): return x * @@\nstep = lambda s: f(s)"
    assert in_a_cell(source, "2") == in_a_cell(source, "2") != in_a_cell(source, "3")


def test_a_library_in_another_site_packages_counts_by_its_version(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "loaded_module.py").write_text("__version__ = '1.2'\ndef scale(s): return s")
    monkeypatch.syspath_prepend(folder)
    (describe := Fingerprinter())(importlib.import_module("loaded_module").scale)
    assert describe.libraries == {"loaded_module": "1.2"}


@pytest.mark.parametrize("name", storage.__all__)
def test_a_users_subclass_stores_only_the_public_name_of_its_base(name):
    class Own(getattr(storage, name)):
        pass

    assert Fingerprinter()(Own)["bases"] == [f"lightning_lazydata.{name}"]


def test_code_that_can_be_followed_adds_nothing_to_what_the_release_stored():
    for name in ("subclass with a schema", "named tuple", "slots", "enum's method", "decorated", "helper"):
        namespace = {"__name__": "__main__"}
        exec(IMPORTS + CHANGES[name][0].replace("@@", "2"), namespace)
        assert not re.search("'(holds|all of|imports)'", str(Fingerprinter()(namespace["step"]))), name


def test_tokenize_is_stored_by_its_public_name_and_arguments():
    assert Fingerprinter()(Tokenize(len, max_length=8, pad_id=1)) == {
        "class": "lightning_lazydata.Tokenize",
        "max_length": 8,
        "pad_id": 1,
        "tokenizer": "builtins.len",
    }


@pytest.mark.slow
def test_fingerprints_are_the_same_in_another_process():
    environment = os.environ | {"PYTHONHASHSEED": "12345"}
    done = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True, check=True)
    assert dict(line.split(": ") for line in done.stdout.splitlines()) == all_fingerprints()


if __name__ == "__main__":
    print("\n".join(f"{name}: {fingerprint}" for name, fingerprint in all_fingerprints().items()))
