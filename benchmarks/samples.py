"""Inputs for models of pictures and of speech, made from what installed packages hold."""

import json
import re
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import scipy.signal
import skimage.data
import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from torch import Tensor

from torchstow.lab.quality import evaluation_text

#: The rate at which Whisper hears.
RATE = 16_000


def crops(count: int, photos: list[Any] | None = None, pixels: int = 224) -> Tensor:
    """Random square parts of photos, by default scikit-image's colour ones, normalized as for ImageNet."""
    data, generator = skimage.data, torch.Generator().manual_seed(0)
    if photos is None:
        photos = [data.astronaut(), data.chelsea(), data.coffee(), data.rocket(), data.stereo_motorcycle()[0]]
    found = []
    for i in range(count):
        photo = torch.tensor(photos[i % len(photos)]).permute(2, 0, 1) / 255
        share, down, across = torch.rand(3, generator=generator).tolist()
        side = int(min(photo.shape[1:]) * (0.5 + share / 2))
        top, left = int((photo.shape[1] - side) * down), int((photo.shape[2] - side) * across)
        part = photo[None, :, top : top + side, left : left + side]
        found.append(F.interpolate(part, pixels, mode="bilinear", antialias=True))
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return (torch.cat(found) - mean) / deviation


def _sentences(text: str) -> list[str]:
    return re.split(r"(?<=\.)\s+", text.strip())


def passages(count: int, words: int = 40) -> list[str]:
    """Runs of plain sentences from Python's language reference, each short enough to say in 30 seconds."""
    sentences = _sentences(evaluation_text())
    found = [""]
    for sentence in (each for each in sentences if re.fullmatch(r"[A-Z][a-z ,]{40,120}\.", each)):
        if len(found[-1].split()) >= words:
            found.append("")
        found[-1] += f" {sentence}"
    return found[:count]


def spoken(texts: list[str]) -> list[Any]:
    """Each text as an array of samples, read by Piper's LJSpeech voice from espeak-ng's phonemes."""
    path = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    voice, about = (hf_hub_download("rhasspy/piper-voices", name) for name in (path, f"{path}.json"))
    session = onnxruntime.InferenceSession(voice, providers=["CPUExecutionProvider"])
    settings = json.loads(Path(about).read_text(encoding="utf-8"))
    ids = settings["phoneme_id_map"]

    def say(sentence: str) -> Any:
        command = ["espeak-ng", "-q", "--ipa", "-v", settings["espeak"]["voice"], "--stdin"]
        clauses = subprocess.run(command, input=sentence, capture_output=True, encoding="utf-8", check=True)
        phonemes = ", ".join(clauses.stdout.strip().splitlines())
        # A gap follows each symbol. With no noise, every run gives the same sound.
        symbols = [ids[each][0] for symbol in f"^{phonemes}.$" if symbol in ids for each in (symbol, "_")]
        inputs = {"input": [symbols], "input_lengths": [len(symbols)], "scales": [0.0, 1.0, 0.0]}
        return session.run(None, inputs)[0].flatten()

    sounds = (np.concatenate([say(each) for each in _sentences(text)]) for text in texts)
    return [scipy.signal.resample_poly(sound, RATE, settings["audio"]["sample_rate"]) for sound in sounds]
