"""Photos that ship in scikit-image, textures drawn here, and timm's ResNet-18.

The photos are in the public domain or CC0; scikit-image's `data` module gives each one's credit.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import skimage.data
import timm
from PIL import Image
from timm.data.config import resolve_data_config
from timm.data.imagenet_info import ImageNetInfo
from timm.data.transforms_factory import create_transform
from torch import nn

from captum_vtcav.images.sources import Transform

TEXTURES = "striped", "dotted", "chequered"

_SIDE = 224
_BACKGROUNDS = (
    "coffee",
    "rocket",
    "camera",
    "chelsea",
    "moon",
    "grass",
    "immunohistochemistry",
    "clock",
)


def classifier(name: str = "resnet18.a1_in1k") -> tuple[nn.Module, Transform, list[str]]:
    """A pretrained ImageNet model, its transform and its class names."""
    model = timm.create_model(name, pretrained=True).eval()
    transform = create_transform(**resolve_data_config({}, model=model))
    descriptions: Any = ImageNetInfo().label_descriptions()
    return model, transform, [description.split(",")[0] for description in descriptions]


def photo(name: str) -> Image.Image:
    """Such as "astronaut", "chelsea", "coffee", "coins" or "rocket"."""
    return Image.fromarray(getattr(skimage.data, name)()).convert("RGB")


def textures(kind: str, count: int = 30, seed: int = 0) -> list[Image.Image]:
    """One of `TEXTURES`, in random sizes, angles and colours, a little warped and grainy."""
    if kind not in TEXTURES:
        raise ValueError(f"kind is one of {TEXTURES}, not {kind!r}.")
    rng = np.random.default_rng([seed, TEXTURES.index(kind)])
    return [_texture(kind, rng) for _ in range(count)]


def random_crops(count: int = 80, seed: int = 0) -> list[Image.Image]:
    """Negatives: pieces of photos that show none of the textures."""
    rng, photos, crops = np.random.default_rng(seed), [photo(name) for name in _BACKGROUNDS], []
    for index in range(count):
        source = photos[index % len(photos)]
        side = min(source.size) * rng.uniform(0.4, 1)
        left, top = (rng.uniform(0, length - side) for length in source.size)
        crops.append(source.resize((_SIDE, _SIDE), box=(left, top, left + side, top + side)))
    return crops


def _texture(kind: str, rng: np.random.Generator) -> Image.Image:
    y, x = np.mgrid[:_SIDE, :_SIDE].astype(np.float32)
    angle, period = rng.uniform(0, np.pi), rng.uniform(22, 64)
    u, v = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
    u, v = (2 * np.pi * w / period for w in (u + rng.uniform(0, 8) * np.sin(v / 40), v))
    if kind == "striped":
        pattern = np.sin(u)
    elif kind == "chequered":
        pattern = 3 * np.sin(u) * np.sin(v)
    else:
        pattern = 0.3 * period / 8 - period / 8 * np.hypot(
            u % (2 * np.pi) - np.pi, v % (2 * np.pi) - np.pi
        ) / (2 * np.pi)
    ink = np.clip(0.5 + 4 * pattern, 0, 1)[..., None]
    first, second = rng.permutation([rng.uniform(0, 150, 3), rng.uniform(150, 255, 3)])
    light = 1 - 0.25 * np.sin(x / rng.uniform(40, 120) + rng.uniform(0, 6))[..., None] ** 2
    pixels = (ink * first + (1 - ink) * second) * light + rng.normal(0, 4, (_SIDE, _SIDE, 1))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
