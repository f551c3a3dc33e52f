import ast
import importlib.metadata
import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest
import torch
from support.common import REPOSITORY, assert_same, code_blocks
from support.configs import needs_hydra_main

pytestmark = pytest.mark.slow

APP = """
import hydra, lightning, torch

class Model(lightning.LightningModule):
    def __init__(self, classes):
        super().__init__()
        self.layer = torch.nn.Linear(3, classes)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.layer(batch[0].mean((2, 3))), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

@hydra.main(config_path=".", config_name="app", version_base="1.3")
def main(cfg):
    dm = hydra.utils.instantiate(cfg.data)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, barebones=True)
    trainer.fit(Model(dm.num_classes), dm)
    import lightning_lazydata.conf
    print(trainer.global_step, "steps with", lightning_lazydata.conf.__file__)
    torch.save(list(dm.train_dataloader()), "batches.pt")

if __name__ == "__main__":
    main()
"""


@pytest.fixture(autouse=True)
def only_what_is_installed(monkeypatch):
    monkeypatch.delenv("PYTHONPATH")


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(*arguments, **options):
    run(sys.executable, "-m", "pip", "--disable-pip-version-check", *arguments, "--no-deps", "--no-index", **options)


def shipped(folder):
    files = (REPOSITORY / folder).rglob("*")
    return [file for file in files if file.is_file() and "__pycache__" not in file.parts and file.suffix != ".so"]


@pytest.fixture(scope="module")
def git_url(tmp_path_factory):
    """The URL of a copy, so that a file which git ignores is missed here as it is by users."""
    copy = tmp_path_factory.mktemp("checkout")
    for name in ("lightning_lazydata", "conf"):
        shutil.copytree(REPOSITORY / name, copy / name, ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    for name in ("pyproject.toml", "setup.py", "README.md", ".gitignore"):
        shutil.copy(REPOSITORY / name, copy)
    git = "git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"
    for words in ("init", "add .", "commit -m copy"):
        run(*git, *words.split())
    return f"git+{copy.as_uri()}"


def train_an_app(install, home, photos, **options):
    """Installs the package in a new environment, and returns an app's output and its batches."""
    venv.create(home, symlinks=True)
    python, packages = home / "bin/python", Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    # This borrows the dependencies, which are gigabytes. It runs no .pth file of theirs, so no editable install.
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    pip(
        "--python",
        python,
        "install",
        "--ignore-installed",
        "--no-build-isolation",
        "--no-cache-dir",
        install,
        **options,
    )
    (home / "app.py").write_text(APP)
    (home / "app.yaml").write_text(code_blocks("docs/hydra.md", "yaml")[0])
    output = run(python, "app.py", f"data.source.root={photos}", "data.pipeline.size=28", cwd=home)
    assert f"2 steps with {packages}/lightning_lazydata/conf/__init__.py" in output
    return output, torch.load(home / "batches.pt")


@pytest.mark.integration
@needs_hydra_main
def test_a_wheel_with_kernels_and_an_install_without_a_compiler_give_the_same_batches(git_url, tmp_path, photos):
    pip("wheel", git_url, "--no-build-isolation", "--wheel-dir", tmp_path)
    [wheel] = tmp_path.glob("*-cp311-abi3-*.whl")
    expected = {
        file.relative_to(REPOSITORY).as_posix()
        for file in shipped("lightning_lazydata")
        if file.suffix not in (".c", ".h")
    }
    expected |= {f"lightning_lazydata/{file.relative_to(REPOSITORY).as_posix()}" for file in shipped("conf")}
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert held == expected | {f"lightning_lazydata/kernels/{name}.abi3.so" for name in ("_native", "_plain")}

    compiled, batches = train_an_app(wheel, tmp_path / "with", photos)
    plain, same_batches = train_an_app(git_url, tmp_path / "without", photos, env=os.environ | {"CC": "no-compiler"})
    assert "train is compiled" in compiled
    assert "train is not compiled (the kernels were not built: no C compiler was found as no-compiler)" in plain
    assert_same(batches, same_batches)


def test_finding_the_configs_does_not_import_torch():
    run(sys.executable, "-c", "import sys, lightning_lazydata.conf; assert 'torch' not in sys.modules")


def test_every_import_is_a_declared_dependency_or_extra():
    def canonical(requirement):
        return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", requirement)[0]).lower()

    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    providers, undeclared = importlib.metadata.packages_distributions(), set()
    extras = project["optional-dependencies"]
    for file in (file for file in shipped("lightning_lazydata") if file.suffix == ".py"):
        for node in ast.walk(ast.parse(file.read_text())):
            declared = project["dependencies"]
            if isinstance(node, ast.Import | ast.ImportFrom):
                modules = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
            elif isinstance(node, ast.Call) and ast.unparse(node.func) == "config.extra":
                module, extra = map(ast.literal_eval, node.args)
                modules, declared = [module], extras.get(extra, [])
            else:
                continue
            for module in {name.partition(".")[0] for name in modules} - {
                *sys.stdlib_module_names,
                "lightning_lazydata",
            }:
                if not set(map(canonical, providers[module])) & set(map(canonical, declared)):
                    undeclared.add(f"{module} in {file.name}")
    assert not undeclared
