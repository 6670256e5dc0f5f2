"""Reads an `ImageRecipe` from the settings of a transformers image processor, or from timm's."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from tensmith.errors import TensmithError
from tensmith.tasks.encoding.images import ImageRecipe

# What a size that is one number means to each processor. With transformers to check a recipe
# against, any other is tried as well.
_SQUARE = ("ViT", "DeiT", "Beit", "EfficientNet", "Siglip", "Pvt")
_BY_SHORTEST_SIDE = ("Bit", "CLIP", "ConvNext", "Levit", "MobileNetV1", "MobileNetV2", "MobileViT")
KNOWN = (*_SQUARE, *_BY_SHORTEST_SIDE, "PoolFormer")
_UNCROPPED_FROM = 384  # ConvNeXt squeezes so large an image into its square.
_PROBES = ((301, 263), (190, 417), (64, 64))


def processor_name(settings: Mapping[str, Any]) -> str:
    name = settings.get("image_processor_type") or settings.get("feature_extractor_type") or ""
    return str(name).partition("ImageProcessor")[0].partition("FeatureExtractor")[0]


def recipe_of(settings: Mapping[str, Any], channels: int) -> ImageRecipe:
    if timm := settings.get("data_config"):
        return _of_timm(timm)
    name = processor_name(settings)
    size = _sides(settings.get("size"), name not in (*_BY_SHORTEST_SIDE, "PoolFormer"))
    crop = _sides(settings.get("crop_size"), True) if settings.get("do_center_crop") else []
    share = settings.get("crop_pct") or 224 / 256
    if name == "ConvNext" and len(size) == 1:
        crop = size * 2
        size = [int(size[0] / share)] if size[0] < _UNCROPPED_FROM else crop
    elif name == "PoolFormer" or (name == "Levit" and len(size) == 1):
        size = [int(n / share) for n in dict.fromkeys(size)]
    if not settings.get("do_resize", True) or not size or len(crop or size) != 2:
        raise TensmithError("the model's image processor does not give images of one size")
    scale = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    mean, std = np.zeros(channels) + bool(settings.get("rescale_offset")), np.ones(channels)
    if settings.get("do_normalize", "image_mean" in settings) and name != "MobileViT":
        mean, std = mean + settings["image_mean"], std * settings["image_std"]
    std = std * (settings["image_std"] if settings.get("include_top") else 1)
    is_bgr, resample = bool(settings.get("do_flip_channel_order")), int(settings.get("resample", 2))
    lines = (scale / std).tolist(), (-mean / std).tolist()
    return ImageRecipe(size, resample, crop or size, *lines, is_bgr=is_bgr)


def _sides(size: Any, is_square: bool) -> list[int]:
    match size:
        case {"height": int(height), "width": int(width)} | [int(height), int(width)]:
            return [height, width]
        case {"shortest_edge": int(side)}:
            return [side]
        case int(side):
            return [side] * (1 + is_square)
    return []


def _of_timm(config: Mapping[str, Any]) -> ImageRecipe:
    crop: Sequence[int] = list(config["input_size"][1:])
    size = [math.floor(n / config["crop_pct"]) for n in crop]
    size = size if config["crop_mode"] == "squash" else list(dict.fromkeys(size))
    mean, std = np.array(config["mean"]), np.array(config["std"])
    resample = int(Image.Resampling[config["interpolation"].upper()])
    return ImageRecipe(size, resample, crop, (1 / 255 / std).tolist(), (-mean / std).tolist(), True)


def checked_recipe(processor: Any, channels: int) -> ImageRecipe:
    """That of a processor, once it has given the same pixels on images of several shapes."""
    recipe, random = recipe_of(processor.to_dict(), channels), np.random.default_rng(0)
    for shape in _PROBES:
        pixels = random.integers(0, 256, (*shape, channels), np.uint8)
        image = Image.fromarray(pixels.squeeze())
        theirs = processor(images=image, return_tensors="pt")["pixel_values"][0].numpy()
        ours = recipe.prepare(image, "a probe")
        if ours.shape != theirs.shape or np.abs(ours - theirs).max() > 1e-5 * np.ptp(theirs):
            raise TensmithError(
                f"a {type(processor).__name__} with these settings prepares images in a way that "
                "Tensmith does not reproduce: `tensmith compile` gives a file for its tensors"
            )
    return recipe
