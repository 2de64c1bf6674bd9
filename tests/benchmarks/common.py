"""What the benchmarks and studies share. Their data folder is described in docs/performance.md."""

import argparse
import time
from functools import cache
from pathlib import Path

import timm
import torch
from PIL import Image

from captum_vtcav import fit_cavs

CONCEPTS = ["striped", "dotted", "chequered", "honeycombed", "waffled"]
CLASSES = {
    "zebra": 340,
    "dalmatian": 251,
    "crossword_puzzle": 918,
    "honeycomb": 599,
    "waffle_iron": 891,
}
MODELS = {
    "resnet18": "resnet18.a1_in1k",
    "resnet50": "resnet50.a1_in1k",
    "inception_v3": "inception_v3.tv_in1k",
    "vgg16": "vgg16.tv_in1k",
    "densenet121": "densenet121.ra_in1k",
    "convnext": "convnext_tiny.fb_in1k",
    "vit": "google/vit-base-patch16-224",
}
PAPER_MODELS = ["resnet50", "inception_v3", "vgg16"]


def arguments(description, models=None, **options):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path)
    if models:
        parser.add_argument("--models", nargs="+", default=models, choices=MODELS)
    for name, default in options.items():
        many = isinstance(default, list)
        kind = type(default[0] if many else default)
        parser.add_argument(f"--{name}", type=kind, default=default, nargs="+" if many else None)
    return parser.parse_args()


@cache
def pretrained(name):
    if name == "vit":
        from transformers import ViTForImageClassification

        model = ViTForImageClassification.from_pretrained(MODELS[name])
        config = {"input_size": 224, "mean": (0.5,) * 3, "std": (0.5,) * 3, "crop_pct": 1.0}
    else:
        model = timm.create_model(MODELS[name], pretrained=True)
        config = timm.data.resolve_data_config({}, model=model)
    return model.eval(), timm.data.create_transform(**config)


def load(files, transform):
    return torch.stack([transform(Image.open(file).convert("RGB")) for file in files])


def class_files(data, name):
    return sorted((data / "classes" / name).iterdir())


def photos(data, transform, per_class, first=0):
    """Some photos of each class, with their labels."""
    chosen = {name: class_files(data, name)[first : first + per_class] for name in CLASSES}
    labels = [CLASSES[name] for name, files in chosen.items() for _ in files]
    return load([file for files in chosen.values() for file in files], transform), labels


def concept_folders(data):
    return {name: data / "concepts" / name for name in CONCEPTS}


def texture_cavs(data, name, layers=None, **options):
    model, transform = pretrained(name)
    return fit_cavs(model, layers, concept_folders(data), data / "random", transform, **options)


def timed(work, repeats=1):
    """The shortest time in seconds, and the last result."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times), result
