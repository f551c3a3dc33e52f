"""The manual's links lead somewhere, and the code on its general pages runs. Other pages have tests of their own."""

import re

import hydra
import lightning
import pytest
import torch
from support.common import REPOSITORY, code_blocks, draw_photos

from lightning_lazydata import Combined, LazyDataModule

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def prose(path):
    return re.sub(r"```.*?```", "", path.read_text(encoding="utf-8"), flags=re.DOTALL)


class Model(lightning.LightningModule):
    def __init__(self, classes=3):
        super().__init__()
        self.head = torch.nn.Linear(3, classes)

    def forward(self, images):
        return self.head(images.mean((2, 3)))

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.fixture
def names(tmp_path, monkeypatch):
    """What the pages take for granted, in a folder that has data/flowers."""
    draw_photos(tmp_path / "data" / "flowers", {"daisy": 7, "rose": 7, "tulip": 7})
    monkeypatch.chdir(tmp_path)
    trainer = lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False)
    return {"trainer": trainer, "model": Model(), "make_model": Model, "backbone": Model(5)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], target


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in prose(PAGES[0])] == []


@pytest.mark.parametrize("page", ["README.md", "docs/migrating.md", "docs/configuration.md"])
def test_the_first_example_trains(page, names):
    exec(code_blocks(page, "python")[0], names)
    assert names["trainer"].global_step == 1


def test_the_kernels_example_logs_what_it_says(names, caplog):
    exec(example := code_blocks("docs/kernels.md", "python")[0], names)
    assert example.partition("...; ")[2].partition("workers")[0] in caplog.text


def test_the_batch_stage_example_mixes_labels(names):
    exec(code_blocks("docs/batch-stage.md", "python")[0], names)
    images, labels = next(iter(LazyDataModule("data/flowers", pipeline=names["pipeline"]).train_dataloader()))
    assert images.shape == (17, 3, 224, 224) and labels.shape == (17, 3)


@pytest.mark.slow
def test_the_recipes_run(names):
    folds, frozen, augmented = code_blocks("docs/recipes.md", "python")[:3]
    exec(folds, names)
    assert len({score["loss"] for score in names["scores"]}) == 5
    exec(frozen, names)
    assert names["features"].shape == (17, 5) and set(names["labels"].tolist()) == {0, 1, 2}
    exec(augmented, names)
    assert list(names["predictions"]) == list(names["dm"].keys("test"))
    assert not torch.equal(*names["passes"][:2])


@pytest.mark.slow
@pytest.mark.filterwarnings("error::lightning_lazydata.LazyDataWarning")
@pytest.mark.parametrize(("block", "steps"), [(3, 2 * 2), (4, 1 + 2 + 3), (5, 2 * 3)], ids=["pk", "active", "fixmatch"])
def test_the_recipes_for_sampling_train(names, block, steps):
    exec(code_blocks("docs/recipes.md", "python")[block], names)
    assert names["trainer"].global_step == steps
    assert all(weights.isfinite().all() for weights in names["trainer"].model.parameters())


@pytest.mark.slow
@pytest.mark.filterwarnings("error::lightning_lazydata.LazyDataWarning")
@pytest.mark.parametrize(
    ("mark", "sides", "called"),
    [
        ("create_transform", [224], " but for RandomErasing"),
        ("TrivialAugmentWide", [176], " but for RandomErasing"),
        ("RandomSolarize", [224] * 2 + [96] * 8, ""),
        ("ViTImageProcessor", [224], " but for ViTImageProcessor"),
    ],
    ids=["timm", "torchvision", "dino", "processor"],
)
def test_the_recipes_for_augmentation_are_compiled(names, mark, sides, called, caplog):
    if "Processor" in mark:
        pytest.importorskip("transformers")
    exec(next(block for block in code_blocks("docs/recipes.md", "python") if mark in block), names)
    names["dm"].setup()
    images = next(iter(names["dm"].train_dataloader()))[0]
    views = images if isinstance(images, list) else [images]
    assert [view.shape[1:] for view in views] == [(3, side, side) for side in sides]
    assert all(-6 < view.min() < 0 < view.max() < 6 for view in views)
    assert f"train is compiled step by step{called}; eval is compiled step by step" in caplog.text


def test_the_sampling_page_runs(names, tmp_path):
    samplers, selections, several = code_blocks("docs/sampling.md", "python")
    modules = [eval(line, {"LazyDataModule": LazyDataModule}) for line in samplers.splitlines()]
    assert [len(dm.train_dataloader().sampler) for dm in modules] == [17, 16, 17]
    keys = (dm := modules[0]).keys("train")
    names |= {"dm": dm, "labelled": keys[:5], "losses": [1] * 17, "hard": keys[:2], "hard_losses": [1, 2]}
    exec(selections, names := names | {"pool": keys[5:], "Combined": Combined, "LazyDataModule": LazyDataModule})
    assert len(names["loader"].dataset) == 12
    draw_photos(tmp_path / "data" / "sketches", {"daisy": 3})
    exec(several, names)
    assert len(names["labels"]) == 17


def test_a_project_laid_out_like_the_template_takes_the_configs_of_the_page(names, tmp_path):
    search_path, flowers = code_blocks("docs/migrating.md", "yaml")
    primary = "defaults:\n  - _self_\n  - data: mnist\npaths: {data_dir: data}\n"
    (tmp_path / "configs" / "data").mkdir(parents=True)
    for name, text in {
        "train": primary,
        "kept": primary + search_path,
        "data/mnist": "a: 1",
        "data/flowers": flowers,
    }.items():
        (tmp_path / "configs" / f"{name}.yaml").write_text(text)
    typed = [word.strip("'") for word in code_blocks("docs/migrating.md", "sh")[0].split()[2:]]
    with hydra.initialize_config_dir(str(tmp_path / "configs"), version_base="1.3"):
        for cfg in (
            hydra.compose("train", typed),
            kept := hydra.compose("kept", ["data=flowers", "data/storage=hdf5"]),
        ):
            assert hydra.utils.instantiate(cfg.data).classes == ["daisy", "rose", "tulip"]
    assert (kept.data.storage.name, kept.data.batch_size) == ("hdf5", 128)
