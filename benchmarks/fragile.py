"""What a bare config saves by keeping fragile weights at more bits, beside one width for everything.

    python -m benchmarks.fragile [MODEL ...]

Speech needs espeak-ng, and pictures need scikit-image.
"""

import copy
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torchmetrics.functional.text import word_error_rate

import torchstow as stow
from benchmarks import results, samples, smollm
from torchstow.lab import quality


class Task(NamedTuple):
    """A float model, and how to score it or a quantized copy."""

    model: Any
    measure: str
    score: Callable[[Any], str]


def language(name: str) -> Task:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batches = quality.token_batches(tokenizer, quality.evaluation_text(), 8)
    reference = quality.log_probabilities(model, batches)
    return Task(
        model,
        "KL",
        lambda other: "0" if other is model else f"{quality.agreement(other, batches, reference).kl:.2g}",
    )


def speech(name: str) -> Task:
    processor, texts = transformers.AutoProcessor.from_pretrained(name), samples.passages(12)
    features = processor(
        samples.spoken(texts), sampling_rate=samples.RATE, return_tensors="pt"
    ).input_features

    def words(text: str) -> str:
        return " ".join(re.findall(r"[a-z]+", text.lower()))

    def score(model: Any) -> str:
        tokens = [each for some in features.split(4) for each in model.generate(some, language="en")]
        heard = processor.batch_decode(tokens, skip_special_tokens=True)
        return f"{float(word_error_rate([*map(words, heard)], [*map(words, texts)])):.1%}"

    return Task(transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name), "word errors", score)


def classes(name: str) -> Task:
    model, pictures = transformers.AutoModelForImageClassification.from_pretrained(name), samples.crops(40)

    def top(other: Any) -> torch.Tensor:
        return torch.cat([other(some).logits.argmax(-1) for some in pictures.split(8)])

    wanted = top(model)
    return Task(
        model,
        "same top class",
        lambda other: "100%" if other is model else f"{float((top(other) == wanted).float().mean()):.0%}",
    )


def features(name: str) -> Task:
    model, pictures = transformers.AutoModel.from_pretrained(name), samples.crops(10)
    wanted = model(pictures).pooler_output

    def score(other: Any) -> str:
        return f"{float(F.cosine_similarity(other(pictures).pooler_output, wanted).mean()):.3f}"

    return Task(model, "cosine", score)


#: By label: the task, the model on the Hub, and the bits that are asked for.
MODELS: dict[str, tuple[Callable[[str], Task], str, int]] = {
    "distilgpt2": (language, "distilbert/distilgpt2", 4),
    "SmolLM2-135M": (language, smollm.name("135M"), 8),
    "Whisper-tiny": (speech, "openai/whisper-tiny", 4),
    "ResNet-50": (classes, "microsoft/resnet-50", 4),
    "DINOv2-small": (features, "facebook/dinov2-small", 4),
}


@torch.no_grad()
def main(labels: list[str]) -> None:
    transformers.logging.set_verbosity_error()
    for label in labels or MODELS:
        prepare, name, bits = MODELS[label]
        task, config = prepare(name), stow.IntxConfig(bits=bits)
        row = {"Model": f"{label}, {bits} bits", "Measure": task.measure, "float32": task.score(task.model)}
        recipes: dict[str, Any] = {"Bare config": config, "One width": {"**": config}}
        for column, recipe in recipes.items():
            report = stow.quantize_(small := copy.deepcopy(task.model), recipe)
            row |= {column: task.score(small), f"{column} (MB)": f"{report.bytes_after / 1e6:.1f}"}
        results.record("fragile", row)


if __name__ == "__main__":
    main(sys.argv[1:])
