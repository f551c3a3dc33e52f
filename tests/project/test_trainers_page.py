"""The recipes of docs/trainers.md train as they are printed, with tiny models."""

import json
from pathlib import Path

import pytest
import torch
from support import annotated
from support.common import code_block, draw_photos
from support.ddp import launch
from support.training import quiet_trainer

pytestmark = pytest.mark.integration
ACCELERATE, HUGGING_FACE, DETR = (
    code_block("docs/trainers.md", name) for name in ("Accelerator", "TrainingArguments", "DetrImageProcessor")
)

ON_TWO_RANKS = """
import json, os, sys, torch
from support.ddp import run_on_forked_ranks

def rank():
    os.environ.update(RANK=os.environ["LOCAL_RANK"], WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", ACCELERATE_USE_CPU="true")
    model, seen = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 64 * 64, 2)), []
    model.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[0].sum((1, 2, 3)).tolist()))
    exec(sys.argv[1], names := {"model": model})
    alone = [names["dm"].batch_at(epoch, step)["image"] for epoch in (0, 1) for step in range(len(names["loader"]))]
    assert seen == torch.cat(alone).sum((1, 2, 3)).tolist()
    json.dump(seen, open(os.environ["RANK"] + ".json", "w"))

run_on_forked_ranks(2, rank)
"""


@pytest.fixture(autouse=True)
def flowers(tmp_path, monkeypatch):
    draw_photos(tmp_path / "data/shapes", {"daisy": 10, "rose": 10})
    monkeypatch.chdir(tmp_path)


def test_accelerate_on_two_processes_trains_on_each_sample_anew_in_each_epoch():
    launch("-c", ON_TWO_RANKS, ACCELERATE)
    seen = [image for rank in "01" for image in json.loads(Path(f"{rank}.json").read_text())]
    assert len(seen) == len(set(seen)) == 2 * 16


def test_hugging_faces_trainer_gets_new_augmentation_in_each_epoch():
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    model, seen = ViTForImageClassification(ViTConfig(image_size=64, num_labels=2, **sizes)), set()
    model.vit.embeddings.register_forward_pre_hook(
        lambda own, inputs: seen.update(inputs[0].sum((1, 2, 3)).tolist() * own.training)
    )
    exec(HUGGING_FACE, names := {"model": model})
    assert len(seen) == 2 * 16
    assert sum("eval_loss" in line for line in names["trainer"].state.log_history) == 2


def make_detr(classes):
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    backbone = ResNetConfig(embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_features=["stage4"])
    parts = {
        f"{part}_{size}": 1 for part in ("encoder", "decoder") for size in ("layers", "attention_heads", "ffn_dim")
    }
    return DetrForObjectDetection(
        DetrConfig(backbone_config=backbone, num_labels=classes, num_queries=5, d_model=32, **parts)
    )


def test_detr_gets_images_that_are_scaled_once_and_is_scored_by_the_sources_areas():
    annotated.write_coco(Path("data/coco"))
    content = json.loads((file := Path("data/coco/annotations.json")).read_text())
    # As boxes, all of them are small.
    file.write_text(json.dumps(content | {"annotations": [one | {"area": 40**2} for one in content["annotations"]]}))
    exec(DETR, names := {"trainer": quiet_trainer(max_epochs=1), "make_detr": make_detr})
    scores, dm = names["trainer"].callback_metrics, names["dm"]
    assert (scores["map_small"], scores["map_large"]) == (-1, -1)
    assert 0 <= scores["map_medium"] <= 1
    image, given = dm.dataset("val")[0][0], next(iter(dm.val_dataloader()))["inputs"]["pixel_values"][0]
    torch.testing.assert_close(given[:, : image.shape[1], : image.shape[2]], image)
