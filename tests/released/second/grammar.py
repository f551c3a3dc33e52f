"""Draws the recorded pipelines as Python text. Only `write.py` runs this: the tests read the text that it saved.

In a template, `$name` stands for one of that rule's alternatives, and `<a|b>` for `a` or `b`.
"""

import random
import re

DATA = {
    "image": ["'rgb'", "'rgb'", "'rgb'", "'grey'", "'rgba'", "'uint16'", "'float'", "'bands'", "'float_bands'"],
    "uint8": ["'rgb'", "'rgb'", "'grey'", "'rgba'"],
    "dense": ["mask", "mask", "depth", "clean", "large", "heat", "after", "parts", "holes"],
    "objects": ["boxes", "boxes masks", "boxes keypoints", "boxes masks keypoints", "landmarks"],
    "fields": ["label", "$dense", "$dense", "$dense $dense", "$objects", "$objects", "$dense $objects"],
    "options": [
        *[""] * 8,
        "storage='none'",
        "storage='none'",
        "channels_last=True",
        "as_dict=False",
        "collate_fn=list",
        "batch_size=1",
    ],
    "normalize": ["None", "None", "None", "'unit'", "'imagenet'", "{'mean': 0.4, 'std': 0.3}"],
    "side": ["6", "8", "9", "12"],
    "larger": ["14", "17", "20", "33"],
    "p": ["p=1", "p=0.5", "p=0.7"],
}

ALBUMENTATIONS = {
    "filter": ["0", "1", "1", "2", "3", "4", "6"],
    "fill": ["fill=<0|7|200>, fill_mask=<0|3|255>", "fill=0, fill_mask=-100", "border_mode=<1|2|4>"],
    "flip": ["A.HorizontalFlip($p)", "A.HorizontalFlip()", "A.VerticalFlip($p)"],
    "crop": ["A.RandomCrop($side, $side)", "A.RandomCrop($side, $side)", "A.CenterCrop($side, $side)"],
    "linear": [
        "A.RandomResizedCrop(($larger, $larger), scale=(<0.08|0.5>, 1))",
        "A.Resize($larger, $larger)",
        "A.SmallestMaxSize($larger)",
        "A.LongestMaxSize(<20|33>)",
    ],
    "constant_pad": ["A.Pad(<2|(1, 3)|(0, 1, 2, 3)>, fill=<0|9>, fill_mask=<1|255>)", "A.PadIfNeeded(26, 30, fill=5)"],
    "one_pass": [
        "$linear, $crop, $flip",
        "$linear, $flip, $constant_pad, $crop",
        "$constant_pad, $crop, $flip, $flip",
        "$crop, $flip",
        "$flip, $crop, A.Pad(2, fill_mask=255)",
        "A.RandomResizedCrop((<$side|$larger>, <$side|$larger>)), $flip",
        "$crop, A.Resize($larger, $larger), $flip",
    ],
    "resize": [
        "A.Resize($larger, $larger, interpolation=$filter, <p=1|p=0.6>)",
        "A.SmallestMaxSize(<14|[14, 18, 25]>, interpolation=$filter)",
        "A.LongestMaxSize(<24|[22, 31]>, area_for_downscale=<None|'image'>)",
        "A.RandomResizedCrop(($larger, $larger), interpolation=$filter, $p)",
        "A.RandomSizedCrop((8, 12), ($larger, $larger), $p)",
    ],
    "pad": [
        "A.Pad(<3|(2, 0)|(1, 2, 3, 4)>, $fill, $p)",
        "A.PadIfNeeded(28, 30, position=<'center'|'random'|'top_left'|'bottom_right'>, $fill)",
        "A.PadIfNeeded(None, None, pad_height_divisor=8, pad_width_divisor=16, $fill)",
        "A.<Random|Center>Crop(<14|26>, <13|30>, pad_if_needed=True, pad_position=<'center'|'random'>, $fill)",
    ],
    "planned": ["$resize", "$pad", "$flip"],
    "turn": ["A.RandomRotate90($p)", "A.RandomRotate90(p=1)", "A.Transpose($p)", "A.D4()", "A.SquareSymmetry()"],
    "warp": [
        "A.Rotate(<20|90>, $fill, $p)",
        "A.SafeRotate(30, $p)",
        "A.Affine(scale=(0.8, 1.2), rotate=(-15, 15), shear=(-5, 5), translate_percent=(-0.1, 0.1), $fill, $p)",
        "A.Perspective($p)",
        "A.ElasticTransform(alpha=20, sigma=4, $p)",
        "A.GridDistortion(num_steps=3, $p)",
        "A.RandomScale((-0.2, 0.5), $p)",
        "A.CropAndPad(px=<2|-1>, keep_size=<True|False>)",
        "A.Crop(1, 2, 14, 14)",
        "A.RandomCropFromBorders($p)",
        "A.RandomGridShuffle((2, 2), $p)",
    ],
    "direct_colour": [
        "A.ColorJitter(hue=0, $p)",
        "A.ToGray($p)",
        "A.GaussianBlur(<0|(3, 5)>, $p)",
        "A.CoarseDropout((1, 3), (2, 4), (2, 4), fill=<0|90>, $p)",
    ],
    "colour": [
        "$direct_colour",
        "$direct_colour",
        "A.<RandomBrightnessContrast|RandomGamma|RGBShift|InvertImg>($p)",
        "A.<Solarize|Posterize|Equalize|ChannelShuffle|Sharpen|GaussNoise|Blur|PixelDropout|Erasing>($p)",
    ],
    # For narrow crops only: in rows of 32 pixels or more, OpenCV rounds a hue differently with AVX2 and AVX-512.
    "hue": ["A.ColorJitter($p)", "A.OneOf([A.ColorJitter(), $direct_colour], p=1)", "A.HueSaturationValue($p)"],
    "container": [
        "A.OneOf([$leaf, $leaf, $leaf], $p)",
        "A.OneOf([$direct_colour, $direct_colour], $p)",
        "A.SomeOf([$leaf, $leaf, $leaf], n=2)",
        "A.Sequential([$leaf, $leaf], $p)",
        "A.OneOrOther($leaf, $leaf)",
        "A.RandomOrder([$leaf, $leaf], n=2)",
    ],
    "leaf": ["$planned", "$turn", "$warp", "$colour", "$colour"],
    "albu": ["$leaf", "$leaf", "$container"],
    "fixed": ["", "", "", "", "A.SmallestMaxSize(<16|21>, interpolation=<1|3>)", "A.Resize(18, 22)"],
    "eval": [
        "A.CenterCrop($side, $side)",
        "A.Resize($side, $larger, interpolation=$filter)",
        "A.SmallestMaxSize(14), A.CenterCrop(12, 12)",
        "A.LongestMaxSize(14), A.PadIfNeeded(16, 16, fill_mask=255)",
        "<$flip|$turn>, $crop",
        "$planned, <$flip|$turn>, $crop",
    ],
}

#: `L` becomes the family's own of `T` and `v2`.
TORCHVISION = {
    "mode": ["Mode.BILINEAR", "Mode.BILINEAR", "Mode.BICUBIC", "Mode.BICUBIC", "Mode.NEAREST"],
    "tv_crop": [
        "L.RandomResizedCrop(<$side|$larger|(9, 14)>, interpolation=$mode)",
        "L.RandomResizedCrop($side, (0.4, 1))",
        "L.RandomCrop($side<|, padding=2|, padding=3, fill=40|, padding=(1, 2), padding_mode='reflect'>)",
        "L.RandomCrop((26, 12), pad_if_needed=True)",
        "L.CenterCrop(<$side|(11, 26)>)",
        "L.Resize(($side, $larger), $mode)",
    ],
    "tv_flip": ["L.RandomHorizontalFlip()", "L.RandomHorizontalFlip()", "L.RandomVerticalFlip(0.7)"],
    "tv_move": [
        "$tv_flip",
        "L.Resize($larger, $mode)",
        "L.Pad(<2|(1, 3)><|, fill=9|, padding_mode='edge'>)",
        "L.RandomRotation(25<|, Mode.BILINEAR|, expand=True>)",
        "L.RandomAffine(10, (0.1, 0.1), (0.9, 1.2), 5)",
        "L.RandomPerspective(0.3, p=0.8)",
    ],
    "v2_move": [
        "v2.RandomZoomOut(side_range=(1, 1.5))",
        "v2.ScaleJitter((24, 24), (0.8, 1.4))",
        "v2.RandomShortestSize([14, 18], 40)",
        "v2.RandomResize(14, 26)",
    ],
    "tv_direct": [
        "L.ColorJitter(0.4, 0.4, <0|0.3>, <0|0.1>)",
        "L.RandomGrayscale(0.6)",
        "L.RandomSolarize(128, 0.7)",
        "L.GaussianBlur(<3|5>)",
    ],
    "tv_colour": [
        "$tv_direct",
        "$tv_direct",
        "L.<RandomInvert|RandomAutocontrast|RandomEqualize>()",
        "L.<RandomPosterize|RandomAdjustSharpness>(3)",
    ],
    "tv_policy": [
        "L.RandAugment(<2|3>, <9|20><|, interpolation=Mode.BILINEAR|, fill=128>)",
        "L.TrivialAugmentWide(<|interpolation=Mode.BILINEAR>)",
        "L.<AutoAugment|AugMix>()",
    ],
    "tv_container": [
        "L.RandomApply([$tv_direct], 0.7)",
        "L.RandomApply([$tv_flip, $tv_colour], 0.6)",
        "L.<RandomChoice|RandomOrder>([$tv_colour, $tv_flip])",
    ],
    "tv_pixels": ["$tv_direct", "$tv_colour", "$tv_policy", "$tv_container", "$tv_flip"],
    "tv_any": ["$tv_move", "$tv_move", "$v2_move", "$tv_colour", "$tv_container"],
    "tv_tensor": ["v2.ToImage()", "L.PILToTensor()", "v2.ToImage(), v2.ToDtype(torch.float32, scale=True)"],
    "tv_eval": ["L.Resize(14, $mode), L.CenterCrop(12)", "L.Resize(($side, $larger), $mode)", "$tv_flip, $tv_crop"],
    "closing": ["T.ToTensor(), T.Normalize([0.5, 0.4, 0.3], [0.2, 0.25, 0.3])"],
    "timm": [
        "create_transform(<12|17>, is_training=True, interpolation=<'bilinear'|'bicubic'|'random'>, $timm_policy"
        "<|, re_prob=0.6, re_mode='pixel'|, re_prob=0.6|, vflip=0.5|, grayscale_prob=0.4, gaussian_blur_prob=0.4>)"
    ],
    "timm_policy": [
        "auto_augment=<'rand-m9-mstd0.5'|'rand-m7-n3-mstd0.5-inc1'|'rand-m15-mmax20-p0.8'>",
        "auto_augment=<'rand-m9-mstd0.5-inc1'|'original'|'3a'|'augmix-m3-w2'>",
        "color_jitter=0.4",
    ],
}

MIXED = {
    "function": ["halve", "scribble", "roll", "Noise()", "A.Lambda(image=darken, $p)", "OwnFlip($p)", "OwnMirror()"],
    "any": ["$albu", "$tv_any", "$function", "$function"],
    "view": ["[$one_pass]", "[$leaf, $crop]", "[$tv_crop, $tv_flip, $tv_pixels, $tv_pixels]"],
    "views": [
        "Views([$one_pass])",
        "$flip, Views([[$one_pass], [$one_pass]], count=[2, 1])",
        "<|$colour, >Views([$view, $view], count=[1, 2])<|, $flip|, halve>",
    ],
    "mosaic": [
        "A.Mosaic(<(2, 2)|(1, 2)>, target_size=(24, 24), cell_shape=(26, 18), fit_mode=<'cover'|'contain'>, $p)"
    ],
    "patches": ["<12|16>", "{'size': (12, 16), 'stride': 10}", "{'size': 12, 'foreground': 0.7}"],
}
RULES = DATA | ALBUMENTATIONS | TORCHVISION | MIXED


def template(image, fields, train, eval="$eval", fixed="$fixed", options="$options"):
    pipeline = f"Pipeline(fixed=[{fixed}], train=[{train}], eval=[{eval}], normalize=$normalize)"
    return f"module({image}, '{fields}', {pipeline}, {options})"


def composed(train, eval):
    return f"module('rgb', 'label', Pipeline.from_compose({train}, {eval}), $options)"


#: How many pipelines each family has, and its template.
FAMILIES = {
    "one-pass": (30, template("$uint8", "$fields", "$one_pass", eval="<$eval|$one_pass>")),
    "one-pass-dense": (16, template("$uint8", "<mask|large|depth|clean> $dense", "$one_pass")),
    "planned": (32, template("$image", "$fields", "$planned, $planned, $crop<|, $flip>")),
    "turned": (14, template("$image", "$fields", "<|$planned, >$turn, $crop<|, $flip>", eval="$turn, $crop")),
    "albumentations": (32, template("$image", "$fields", "$albu, $albu, $crop<|, $colour>", eval="<|||$leaf, >$eval")),
    "warped": (14, template("$image", "$fields", "$warp, $flip, $crop")),
    "hue": (5, template("'rgb'", "<label|$fields>", "$linear, $crop, $hue")),
    "colour": (10, template("'rgb'", "<label|$fields>", "$one_pass, $direct_colour, <$colour|$container>")),
    "v1-policy": (6, template("'rgb'", "label", "$tv_crop, $tv_policy", "$tv_eval")),
    "v2-policy": (6, template("'rgb'", "label", "$tv_crop, $tv_policy", "$tv_eval")),
    "v1-pil": (12, template("<'rgb'|$uint8>", "label", "<|$tv_move, >$tv_crop, $tv_pixels, $tv_pixels", "$tv_eval")),
    "v1-tensor": (8, template("$image", "label", "$tv_tensor, $tv_move, $tv_crop, $tv_pixels", "$tv_eval")),
    "v2-pil": (12, template("'rgb'", "label", "$tv_crop, $tv_pixels, $tv_pixels", "$tv_eval", "<|L.Resize(16)>")),
    "v2-fields": (22, template("$image", "$fields", "$tv_any, $tv_crop, <$tv_flip|$tv_colour>", "$tv_eval")),
    "v2-tensor": (14, template("$image", "$fields", "$tv_tensor, $tv_any, $tv_crop<|, L.RandomErasing()>", "$tv_eval")),
    "v1-compose": (
        4,
        composed(
            "T.Compose([<|T.Resize(16), >$tv_crop, $tv_pixels, $closing<|, T.RandomErasing(0.8)>])",
            "T.Compose([T.Resize(16), T.CenterCrop(12), $closing])",
        ),
    ),
    "timm": (12, composed("$timm", "create_transform(12, interpolation=<'bilinear'|'bicubic'>)")),
    "mixed": (20, template("$image", "$fields", "$any, $any, <$crop|$tv_crop>, $function", "<|halve, >$eval")),
    "views": (14, template("<'rgb'|$image>", "label", "$views", eval="<$eval|$eval|T.FiveCrop(8)>")),
    "mosaic": (10, template("$image", "<$objects|$fields>", "$mosaic, $flip, $crop")),
    "unaligned": (8, template("$image", "after <label|$dense>", "<$one_pass|$any, $crop>", options="aligned=False")),
    "patches": (
        14,
        template("$image", "$fields", "<$flip|$turn|$albu>, $crop", "<|$eval>", options="patches=$patches"),
    ),
}


def expand(text, rng):
    # Of Python's random functions, only `random()` is promised to give the same numbers in every version.
    def pick(alternatives):
        return alternatives[int(rng.random() * len(alternatives))]

    while "$" in text or "<" in text:
        text = re.sub(r"<([^<>]*)>", lambda found: pick(found[1].split("|")), text)
        text = re.sub(r"\$(\w+)", lambda found: pick(RULES[found[1]]), text)
    return text


def candidates(family, number):
    """Pipelines without end. The first that the release runs with no error or warning is recorded."""
    rng = random.Random(f"{family} {number}")
    while True:
        text = expand(FAMILIES[family][1], rng).replace(", )", ")")
        yield re.sub(r"\bL\.", "T." if family.startswith("v1") else "v2.", text)
