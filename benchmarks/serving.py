"""KL divergence of SmolLM2-135M as compressed-tensors, run by transformers in a process without Torchstow.

python -m benchmarks.serving [FOLDER]

FOLDER is a model that was quantized as below and saved, to spare the minutes that calibration takes.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import torchstow as stow
from benchmarks import results, smollm
from benchmarks.quality import WINDOW, WINDOWS
from torchstow import hf
from torchstow.lab import quality

SIZE = "135M"
RECIPE = {"*_proj": stow.IntxConfig(bits=4)}

ELSEWHERE = """
import sys
sys.modules["torchstow"] = None  # importing it now fails
import torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained("served", dtype=torch.float32)
with torch.no_grad():
    torch.save([model(batch).logits for batch in torch.load("batches.pt")], "logits.pt")
"""


def measure(label: str, model: Any, batches: list[Tensor], reference: list[Tensor]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder, narrow = Path(scratch), stow.to_dtype(model, torch.bfloat16)  # as it would be served
        report = stow.export(narrow, batches[0][:, :8], folder / "served", target="compressed-tensors")
        torch.save(batches, folder / "batches.pt")
        subprocess.run([sys.executable, "-c", ELSEWHERE], cwd=folder, check=True)
        logits = iter(stow.load(folder / "logits.pt", mmap=True))
        kl, top1 = quality.agreement(lambda batch: next(logits), batches, reference)
    row = {"Method": label, "Folder (MB)": f"{report.nbytes / 1e6:.1f}", "KL": f"{kl:#.3g}"}
    results.record("compressed-tensors", row | {"Same top token": f"{top1:.1%}"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?")
    saved = parser.parse_args().folder
    batches = quality.token_batches(smollm.tokenizer(SIZE), quality.evaluation_text(), WINDOWS, WINDOW)
    reference = quality.log_probabilities(model := smollm.load(SIZE), batches)
    stow.quantize_(model, RECIPE)
    measure("4 bits, no data", model, batches, reference)
    if saved:
        model = transformers.AutoModelForCausalLM.from_pretrained(saved, dtype=torch.float32)
    else:
        stow.quantize_(model := smollm.load(SIZE), RECIPE, calibration=hf.sample_batches(model))
    measure("4 bits, calibrated", model, batches, reference)


if __name__ == "__main__":
    main()
