"""The tag experiment (section 4.4 of the Visual-TCAV paper) on drawn images.

Three shapes lie in clutter, so that they take some learning. Each class also has a tag, a letter
in a coloured square, which gives the class away in a share of the training images.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor, nn

CLASSES = "ring", "cross", "triangle"
TAGS = "C", "T", "Z"
LAYERS = "block4", "block5", "block6"
SIDE = 48

_TAG_COLOURS = (0, 255, 255), (255, 0, 255), (110, 0, 190)
_LETTERS = (
    [(0.75, 0.25), (0.25, 0.25), (0.25, 0.75), (0.75, 0.75)],
    [(0.25, 0.25), (0.75, 0.25), (0.5, 0.25), (0.5, 0.75)],
    [(0.25, 0.25), (0.75, 0.25), (0.25, 0.75), (0.75, 0.75)],
)
_WIDTHS = 3, 16, 24, 32, 48, 64, 64


@dataclass(frozen=True, eq=False)
class Scenes:
    images: Tensor
    shape_masks: Tensor
    tag_masks: Tensor


def draw(shapes: list[int | None], tags: list[int | None], seed: int) -> Scenes:
    """An image for each pair of a shape and a tag; `None` leaves that part out."""
    rng = np.random.default_rng(seed)
    drawn = [_scene(shape, tag, rng) for shape, tag in zip(shapes, tags, strict=True)]
    images, shape_masks, tag_masks = (torch.tensor(np.stack(c)) for c in zip(*drawn, strict=True))
    return Scenes(images.permute(0, 3, 1, 2), shape_masks, tag_masks)


def wrongly_tagged(shape: int, count: int = 200, seed: int = 0) -> Scenes:
    """Test images of one class with the tag of the next."""
    return draw([shape] * count, [(shape + 1) % 3] * count, 1000 + 3 * seed + shape)


def concept_images(count: int = 120, seed: int = 0) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Examples and negatives of each shape and each tag, chosen as in the paper."""
    rng, examples, negatives = np.random.default_rng(2000 + seed), {}, {}

    def images(shapes: list[int | None], tags: list[int | None]) -> Tensor:
        chosen = ([side[i] for i in rng.integers(len(side), size=count)] for side in (shapes, tags))
        return draw(next(chosen), next(chosen), int(rng.integers(2**32))).images

    for index, (shape, tag) in enumerate(zip(CLASSES, TAGS, strict=True)):
        others: list[int | None] = [(index + 1) % 3, (index + 2) % 3]
        examples[shape], negatives[shape] = images([index], [None]), images(others, [0, 1, 2])
        examples[tag], negatives[tag] = images([None], [index]), images([0, 1, 2], others)
    return examples, negatives


def train(tagged_share: float, seed: int = 0, count: int = 3000, epochs: int = 8) -> nn.Module:
    """Six convolutions and global average pooling. One seed gives all shares the same scenes."""
    labels = torch.arange(count) % 3
    tags = [label if i < tagged_share * count else None for i, label in enumerate(labels.tolist())]
    images = draw(labels.tolist(), tags, seed).images
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        model = _network()
        batches = [rows for _ in range(epochs) for rows in torch.randperm(count).split(50)]
        optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, len(batches))
        for rows in batches:
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimiser.step()
            schedule.step()
    return model.eval()


def _network() -> nn.Module:
    model = nn.Sequential()
    for index in range(6):
        convolution = nn.Conv2d(_WIDTHS[index], _WIDTHS[index + 1], 3, 2 - index % 2, 1, bias=False)
        block = nn.Sequential(convolution, nn.BatchNorm2d(_WIDTHS[index + 1]), nn.ReLU())
        model.add_module(f"block{index + 1}", block)
    model.add_module("head", nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 3)))
    return model


def _scene(shape: int | None, tag: int | None, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    def shade(low: int, high: int) -> tuple[int, ...]:
        return tuple((rng.integers(low, high) + rng.integers(-25, 25, 3)).tolist())

    image = Image.new("RGB", (SIDE, SIDE), shade(50, 110))
    pen = ImageDraw.Draw(image)
    for start in rng.uniform(0, SIDE, (6, 2)):
        pen.line([*start, *(start + rng.uniform(-9, 9, 2))], shade(40, 200), 2)
    outline = Image.new("L", image.size)
    _shape(ImageDraw.Draw(outline), shape or 0, rng)
    if shape is not None:
        image.paste(shade(130, 210), mask=outline)
    size, tag_mask = int(rng.integers(8, 13)), np.zeros((SIDE, SIDE), dtype=bool)
    left, top = rng.integers(0, SIDE - size, 2).tolist()
    if tag is not None:
        pen.rectangle((left, top, left + size - 1, top + size - 1), _TAG_COLOURS[tag])
        pen.line([(left + x * size, top + y * size) for x, y in _LETTERS[tag]], "white")
        tag_mask[top : top + size, left : left + size] = True
    pixels = np.asarray(image) / 255 + rng.normal(0, 0.06, (SIDE, SIDE, 3))
    shape_mask = (np.asarray(outline) > 0) & ~tag_mask & (shape is not None)
    return pixels.clip(0, 1).astype(np.float32), shape_mask, tag_mask


def _shape(pen: ImageDraw.ImageDraw, shape: int, rng: np.random.Generator) -> None:
    radius, turn = rng.uniform(7, 12), rng.uniform(0, 2 * np.pi)
    centre = rng.uniform(radius, SIDE - radius, 2)
    angles = turn + np.linspace(0, 2 * np.pi, (25, 5, 4)[shape])
    corners = centre + radius * np.stack([np.cos(angles), np.sin(angles)], 1)
    for stroke in (corners[[0, 2]], corners[[1, 3]]) if shape == 1 else (corners,):
        pen.line(stroke.flatten().tolist(), 255, 2)
