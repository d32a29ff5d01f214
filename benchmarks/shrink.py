"""What ``shrink_`` achieves on four kinds of model, measured on examples unlike those that it was given.

python -m benchmarks.shrink [--only PATTERN]

It needs scikit-image, and Debian's packages mate-backgrounds and espeak-ng.
"""

import argparse
import copy
import random
import re
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image
from sentence_transformers import SentenceTransformer
from torch import Tensor, nn

import torchstow as stow
from benchmarks import results, samples
from torchstow.lab import quality

# No photo is on both sides.
PHOTOS = {
    "given": "astronaut.png rocket.jpg china.jpg flower.jpg camera.png grass.png Aqua.jpg Dune.jpg "
    "Garden.jpg TwoWings.jpg Wood.jpg page.png",
    "fresh": "chelsea.png coffee.png motorcycle_left.png coins.png brick.png LadyBird.jpg YellowFlower.jpg "
    "FreshFlower.jpg GreenMeadow.jpg RainDrops.jpg Blinds.jpg Storm.jpg",
}
FOLDERS = [
    Path(str(files("skimage") / "data")),
    Path(str(files("sklearn") / "datasets" / "images")),
    Path("/usr/share/backgrounds/mate/nature"),
]
CONFIDENT = 0.5  # the float model's probability for its top class


class Subject(NamedTuple):
    model: nn.Module
    given: Any  # the examples that shrink_ gets
    fresh: Any


def photos(side: str, count: int, pixels: int) -> Tensor:
    found = []
    for name in PHOTOS[side].split():
        photo = Image.open(next(folder / name for folder in FOLDERS if (folder / name).exists()))
        photo.thumbnail((800, 800))
        found.append(np.array(photo.convert("RGB")))
    return samples.crops(count, found, pixels)


def sentences(side: str, count: int) -> list[str]:
    text = quality.calibration_text() if side == "given" else quality.evaluation_text()
    found = [each for each in dict.fromkeys(re.split(r"(?<=\.)\s+", text)) if 40 < len(each) < 200]
    return random.Random(0).sample(found, count)


def encoder() -> Subject:
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    return Subject(model, sentences("given", 192), sentences("fresh", 200))


def vision(kind: Any, name: str, pixels: int) -> Subject:
    return Subject(
        kind.from_pretrained(name), photos("given", 36, pixels), photos("fresh", 48, pixels).split(4)
    )


def whisper() -> Subject:
    processor = transformers.AutoFeatureExtractor.from_pretrained(name := "openai/whisper-tiny")
    clips = samples.spoken(samples.passages(14, words=12))
    features = processor(clips, sampling_rate=samples.RATE, return_tensors="pt").input_features
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    return Subject(model, features[:8], features[8:].split(2))


@torch.no_grad()
def same_class(subject: Subject, small: nn.Module) -> str:
    pictures = photos("fresh", 180, 224)
    top = torch.cat([subject.model(each).logits for each in pictures.split(4)]).softmax(1).max(1)
    sure = top.values > CONFIDENT
    same = torch.cat([small(each).logits for each in pictures[sure].split(4)]).argmax(1) == top.indices[sure]
    return f"top class on {same.float().mean():.1%} of {len(same)} confident photos"


def same_neighbours(subject: Subject, small: Any) -> str:
    texts = sentences("fresh", 800)
    encoders: list[Any] = [subject.model, small]
    vectors = (model.encode(texts, convert_to_tensor=True) for model in encoders)
    old, new = ((each @ each.T).fill_diagonal_(-1).topk(10).indices for each in vectors)
    nearest, ten = (
        (old[:, 0] == new[:, 0]).float().mean(),
        (old[:, :, None] == new[:, None]).sum() / old.numel(),
    )
    return f"{nearest:.1%} of nearest neighbours, {ten:.1%} of the nearest ten"


class Case(NamedTuple):
    name: str
    load: Callable[[], Subject]
    budget: dict[str, Any]
    kept: Callable[[Subject, nn.Module], str] | None = None


RESNET = partial(vision, transformers.ResNetForImageClassification)
DINO = partial(vision, transformers.AutoModel, "facebook/dinov2-small")
CASES = [
    Case("ResNet-50", partial(RESNET, "microsoft/resnet-50", 224), {"size": "20MB"}, same_class),
    Case("all-MiniLM-L6-v2", encoder, {"size": "18MB"}, same_neighbours),
    Case("all-MiniLM-L6-v2", encoder, {"error": 0.05}),
    Case("ResNet-18 at 128 pixels", partial(RESNET, "microsoft/resnet-18", 128), {"error": 0.05}),
    Case("DINOv2-small at 112 pixels", partial(DINO, 112), {"error": 0.05}),
    Case("Whisper-tiny", whisper, {"error": 0.05}),
]


def measure(label: str, case: Case) -> None:
    subject = case.load()
    small, start = copy.deepcopy(subject.model), time.process_time()
    report = stow.shrink_(small, subject.given, **case.budget)
    seconds = time.process_time() - start
    print(report)
    with tempfile.TemporaryDirectory() as scratch:
        stow.save(small, path := Path(scratch, "model.safetensors"))
        size = path.stat().st_size
    row = {
        "Model and budget": label,
        "Before (MB)": f"{report.original_size / 1e6:.1f}",
        "File (MB)": f"{size / 1e6:.2f}",
        "Error, reported": f"{report.error:.1%}",
        "Error, fresh": f"{stow.compare(subject.model, small, subject.fresh).error:.1%}",
        "Keeps": case.kept(subject, small) if case.kept else "",
        "CPU seconds": f"{seconds:.0f}",
    }
    results.record("shrink", row)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run only the rows whose names match this expression")
    only = parser.parse_args().only
    for case in CASES:
        ((keyword, value),) = case.budget.items()
        if re.search(only, label := f"{case.name}, {keyword}={value}"):
            measure(label, case)


if __name__ == "__main__":
    main()
