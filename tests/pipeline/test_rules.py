"""Every rule in the table against its library, in random mixes of the rules' own examples, on every kind of field."""

import ast
import random
from pathlib import Path

import albumentations as A
import numpy as np
import pytest
from support.common import noise
from support.pipelines import scene, serve
from timm import data as timm
from timm.data import transforms as timm_transforms
from torchvision import transforms as v1
from torchvision.transforms import v2

import lightning_lazydata
from lightning_lazydata import LazyDataError, Pipeline
from lightning_lazydata.batching.route import Route
from lightning_lazydata.fields.kinds import Schema
from lightning_lazydata.kernels import available
from lightning_lazydata.libraries.rules import RULES
from lightning_lazydata.pipeline.parsing import parse_stage
from lightning_lazydata.pipeline.running.draft import form_of
from lightning_lazydata.pipeline.running.node import ways
from lightning_lazydata.pipeline.running.stage import Stage

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error:.*differs from its library")

HOMES = {"albumentations": [A], "v1": [v1], "v2": [v2], "timm": [timm, timm_transforms]}
KINDS = {"after": "image", "depth": "map", "large": "map", "parts": "mask"}
FIELDS = ["", "", "", "mask", "mask depth parts", "after", "large", "boxes", "mask boxes keypoints masks", "keypoints"]
WHITE = {np.uint8: 255.0, np.uint16: 65535.0, np.float32: 1.0}
CATCHING = ast.ExceptHandler, ast.withitem
# Steps that have no rule, so that ops meet a library's call.
WITHOUT_RULES = {"albumentations": A.Sharpen, "v1": v1.RandomPerspective, "v2": v2.RandomChannelPermutation}
WITHOUT_RULES["timm"] = lambda: timm.ResizeKeepRatio(30)


def examples(home):
    """A function that makes each example in the table, by the name of its class."""
    library = "torchvision" if home in ("v1", "v2") else home
    return [
        (name, lambda entry=entry, kind=kind, number=number: entry.example(kind, number))
        for key, entry in RULES.items()
        for name in [key.removeprefix(f"{library}.")]
        for kind in [getattr(module, name) for module in HOMES[home] if hasattr(module, name)][:1]
        # test_stacks.py has the rules for volumes.
        if key != name and not issubclass(kind, A.Transform3D)
        for number in range(len(entry.examples))
    ]


def stage_of(transforms, schema=None, fast=True):
    return Stage(parse_stage(transforms, "data.pipeline.train"), "train", schema, fast)


def any_sample(draw, fields, form):
    seed, height, width = draw.getrandbits(32), draw.randint(64, 80), draw.randint(64, 80)
    rng, (dtype, channels) = np.random.default_rng(seed), form
    sample = scene(seed, height, width)
    sample["boxes"] += rng.random((3, 4), np.float32)
    sample["keypoints"][..., :2] += rng.random((3, 3, 2), np.float32)
    if "boxes" not in fields:
        sample["keypoints"] = sample["keypoints"][0]
    for number, name in enumerate(["image", "after"]):
        levels = noise(seed + number, height, width, channels)
        sample[name] = (levels * WHITE[dtype] / 255).astype(dtype)
    sample["depth"] = rng.random((height, width, 1), np.float32)
    sample["large"] = noise(seed, 2 * height, 2 * width)
    sample["parts"] = rng.integers(0, 9, (height, width), np.int32)
    sample["masks"] = rng.integers(0, 2, (3, height, width), np.uint8)
    sample = {name: sample[name] for name in ["image", *fields]}
    for array in sample.values():
        array.flags.writeable = False
    return sample


def outcome(stage, sample, seed):
    """The sample after the stage, or the error if that refuses it."""
    try:
        with stage.isolated():
            made = stage(sample, seed)
    except LazyDataError as error:
        return error
    # A mask's dtype may depend on which steps fired. Its ids may not.
    return {name: value.astype(np.int64) if name in ("mask", "parts") else value for name, value in made.items()}


def assert_equal(made, expected, why):
    assert type(made) is type(expected), f"{expected if type(made) is dict else made}: {why}"
    for name, value in expected.items() if type(expected) is dict else ():
        assert (made[name].shape, made[name].dtype) == (value.shape, value.dtype), f"{name}: {why}"
        tolerance = 1e-6 if value.dtype.kind == "f" else 0
        np.testing.assert_allclose(made[name], value, rtol=tolerance, atol=tolerance, err_msg=f"{name}: {why}")


@pytest.mark.parametrize("kernels", ["1", "0"])
@pytest.mark.parametrize("home", HOMES)
def test_any_mix_of_rules_gives_what_the_library_gives(home, kernels, monkeypatch):
    monkeypatch.setenv(available.SWITCH, kernels)
    draw, every, by_rule = random.Random(home), examples(home), set()
    forms = [(np.uint8, 3)] * 8 + [(np.uint8, 1), (np.uint8, 1), (np.uint8, 4), (np.uint16, 6), (np.float32, 3)]
    # Each example comes once alone on a plain photo, and then twice among others.
    for turn, (name, make) in ((turn, example) for turn in range(3 if kernels == "1" else 2) for example in every):
        transforms = [make(), *(draw.choice(every)[1]() for _ in range(draw.randint(1, 3) if turn else 0))]
        transforms += [WITHOUT_RULES[home]()] * (turn > 0 and draw.random() < 0.2)
        draw.shuffle(transforms)
        if turn and home == "albumentations" and draw.random() < 0.3:
            limits = draw.choice(
                [{"min_visibility": 0.4}, {"min_area": 150, "min_width": 9}, {"max_accept_ratio": 1.5}]
            )
            transforms = A.Compose(transforms, bbox_params=A.BboxParams("pascal_voc", **limits))
        if turn and home in ("v1", "v2") and draw.random() < 0.5:
            transforms = [draw.choice([v2.ToImage()] * 4 + [v1.ToTensor()]), *transforms]
        schema = Schema(declared=KINDS, flip_pairs=((0, 1),))
        fast, slow = (stage_of(transforms, schema, fast) for fast in (True, False))
        for _ in range(4):
            fields = draw.choice(FIELDS).split() if turn and home in ("albumentations", "v2") else []
            fields = fields or ["boxes"] * ("BBox" in name)
            sample = any_sample(draw, fields, draw.choice(forms) if turn else forms[0])
            seed = draw.getrandbits(64)
            why = f"{transforms} on {form_of(sample, schema)} with the seed {seed}"
            assert_equal(outcome(fast, sample, seed), outcome(slow, sample, seed), why)
            by_rule |= {name} if ways(fast.nodes, form_of(sample, schema))[0] != (name, False) and not turn else set()
    assert by_rule == {name for name, _ in every}


@pytest.mark.parametrize("kernels", ["1", "0"])
@pytest.mark.parametrize(
    "fields", ["", "mask", "boxes", "mask boxes keypoints masks", "after depth large parts keypoints"]
)
def test_any_mix_that_is_drawn_for_a_whole_batch_gives_the_librarys_batches(fields, kernels, both_ways, monkeypatch):
    monkeypatch.setenv(available.SWITCH, kernels)
    draw, whole, every = random.Random(fields + kernels), 0, {}
    for home in ["albumentations"] + (["v2"] + ["v1"] * (not fields)) * (kernels == "1"):
        made = [make() for _, make in examples(home)]
        every[home] = [step for step in made if not Route.of(stage_of([step]), None).obstacle]
    while whole < 12:
        home = draw.choice(list(every))
        steps = draw.choices(every[home], k=draw.randint(1, 4))
        if "boxes" not in fields:
            last = A.RandomCrop(24, 28, pad_if_needed=True, fill=77, fill_mask=255)
            steps.append(last if home == "albumentations" else HOMES[home][0].RandomCrop((9, 12)))
        pipeline = Pipeline(train=steps, normalize=draw.choice([None, "unit", {"mean": 0.4, "std": 0.3}]))
        form = np.uint8, draw.choice([3, 3, 3, 1, 4])
        samples = [any_sample(draw, fields.split(), form) for _ in range(6)]
        if "boxes" in fields:
            samples[3] |= {name: samples[3][name][:0] for name in fields.split() if name != "mask"}
        kinds = {name: kind for name, kind in KINDS.items() if name in fields}
        stage = pipeline.with_schema(Schema(declared=kinds)).stage("train")
        if Route.of(stage, samples[0]).obstacle or any(
            type(outcome(stage, sample, 0)) is not dict for sample in samples
        ):
            continue
        options = {"storage": "memmap", "as_dict": True, "channels_last": whole % 2 == 0, "seed": whole, "kinds": kinds}
        options |= {"flip_pairs": [[0, 1]]} if "keypoints" in fields else {}
        whole += both_ways(lambda: serve(samples, pipeline, **options))  # noqa: B023


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("channels", [1, 3, 6])
def test_each_channel_of_a_mask_moves_as_a_mask_without_channels_does(channels, fast):
    image, mask = noise(0, 30, 36), noise(1, 30, 36, channels)
    for step in v2.RandomHorizontalFlip(1), v2.Resize(20), v2.RandomRotation(40, fill=9), v2.RandomPerspective(p=1):
        stage = stage_of([step], fast=fast)
        planes = [outcome(stage, {"image": image, "mask": plane}, 0)["mask"] for plane in mask.transpose(2, 0, 1)]
        made = outcome(stage, {"image": image, "mask": mask}, 0)["mask"]
        np.testing.assert_array_equal(made, np.stack(planes, axis=-1), str(step))


def test_no_fast_path_hides_an_error_behind_a_slower_one():
    package = Path(lightning_lazydata.__file__).parent
    files = [*package.glob("ops/*.py"), *package.glob("kernels/*.py"), *package.glob("libraries/*/*rules.py")]
    files += [
        package / name
        for name in ("pipeline/running/node.py", "pipeline/running/batch_plan.py", "batching/compiled.py")
    ]
    handlers = [node for file in files for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, CATCHING)]
    caught = {ast.unparse(getattr(node, "type", None) or node.context_expr) for node in handlers}
    assert "Unsupported" in caught and not [text for text in caught if "Exception" in text]
