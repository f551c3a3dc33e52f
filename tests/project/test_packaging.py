import ast
import importlib.metadata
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
from support.common import REPOSITORY, code_blocks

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


def pip(*arguments):
    run(sys.executable, "-m", "pip", "--disable-pip-version-check", *arguments, "--no-deps", "--no-index")


def shipped(folder):
    files = (REPOSITORY / folder).rglob("*")
    return [file for file in files if file.is_file() and "__pycache__" not in file.parts]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the git URL of a copy, so that a file which git ignores is missed here as it is by users."""
    copy = tmp_path_factory.mktemp("checkout")
    for name in ("lightning_lazydata", "conf"):
        shutil.copytree(REPOSITORY / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(REPOSITORY / name, copy)
    git = "git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"
    for words in ("init", "add .", "commit -m copy"):
        run(*git, *words.split())
    pip("wheel", f"git+{copy.as_uri()}", "--no-build-isolation", "--wheel-dir", copy / "dist")
    return next((copy / "dist").glob("*-py3-none-any.whl"))


def test_the_wheel_holds_every_file_and_trains_a_users_app_in_a_new_environment(wheel, tmp_path, photos):
    expected = {file.relative_to(REPOSITORY).as_posix() for file in shipped("lightning_lazydata")}
    expected |= {f"lightning_lazydata/{file.relative_to(REPOSITORY).as_posix()}" for file in shipped("conf")}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected

    venv.create(home := tmp_path / "env", symlinks=True)
    pip("--python", home / "bin/python", "install", wheel)
    # This borrows the dependencies, which are gigabytes. It runs no .pth file of theirs, so no editable install.
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    (tmp_path / "app.py").write_text(APP)
    (tmp_path / "app.yaml").write_text(code_blocks("docs/configuration.md", "yaml")[0])
    output = run(home / "bin/python", "app.py", f"data.source.root={photos}", "data.pipeline.size=28", cwd=tmp_path)
    assert f"2 steps with {packages}/lightning_lazydata/conf/__init__.py" in output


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
