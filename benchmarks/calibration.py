"""What calibration gains on an encoder, and how its time grows with a model's depth.

python -m benchmarks.calibration
"""

import time
from typing import Any

import torch
import transformers
from torch import Tensor

import torchstow as stow
from benchmarks import results, smollm
from torchstow import IntxConfig
from torchstow.lab import quality

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


@torch.no_grad()
def embed(model: Any, texts: list[Any]) -> Tensor:
    return torch.nn.functional.normalize(torch.cat([model(**each)[0].mean(1) for each in texts]))


def encoder() -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)

    def paragraphs(text: str, count: int) -> list[Any]:
        options = {"truncation": True, "max_length": 128, "return_tensors": "pt"}
        return [dict(tokenizer(each, **options)) for each in text.split("\n\n")[:count]]

    samples, texts = paragraphs(quality.calibration_text(), 48), paragraphs(quality.evaluation_text(), 100)
    expected = embed(transformers.AutoModel.from_pretrained(ENCODER), texts)
    for bits in (3, 4, 8):
        row = {"Bits": str(bits)}
        for name in ("No data", "Calibrated", "Rotated"):
            model = transformers.AutoModel.from_pretrained(ENCODER)
            config = IntxConfig(bits, rotate=name == "Rotated")
            stow.quantize_(model, {"**": config}, calibration=None if name == "No data" else samples)
            row[name] = f"{(embed(model, texts) - expected).norm(dim=1).mean():.3f}"
        results.record("quality-encoder", row)


def depth() -> None:
    sizes = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 704, "num_attention_heads": 4}
    samples = [torch.randint(256, (1, 128)) for _ in range(8)]

    for layers in (4, 10, 20, 40):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=layers, **sizes))
        start = time.process_time()
        stow.quantize_(model, smollm.RECOMMENDED, calibration=samples)
        seconds = (time.process_time() - start) / layers
        results.record("calibration-depth", {"Layers": str(layers), "CPU seconds a layer": f"{seconds:.2f}"})


if __name__ == "__main__":
    encoder()
    depth()
