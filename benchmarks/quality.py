"""KL divergence from float32 and file size of 4-bit SmolLM2, beside torchao.

python -m benchmarks.quality [135M] [360M] [--only TEXT]
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

import torchstow as stow
from benchmarks import results
from torchstow.lab import quality

EVALUATION_WINDOWS, CALIBRATION_WINDOWS, WINDOW = 8, 16, 256


def with_torchao(model: Any, zero_point: bool) -> None:
    from torchao.quantization import Int8DynamicActivationIntxWeightConfig, MappingType, PerGroup, quantize_

    mapping = MappingType.ASYMMETRIC if zero_point else MappingType.SYMMETRIC
    config = Int8DynamicActivationIntxWeightConfig(
        weight_dtype=torch.int4,  # type: ignore[attr-defined]
        weight_granularity=PerGroup(32),
        weight_mapping_type=mapping,
    )
    quantize_(model, config)


def file_size(model: Any, save: Callable[[Any, Path], Any]) -> int:
    with tempfile.TemporaryDirectory() as folder:
        save(model.state_dict(), Path(folder) / "model.pt")
        return (Path(folder) / "model.pt").stat().st_size


def compare(size: str, only: str) -> None:
    name = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batches = quality.token_batches(tokenizer, quality.evaluation_text(), EVALUATION_WINDOWS, WINDOW)
    samples = quality.token_batches(tokenizer, quality.calibration_text(), CALIBRATION_WINDOWS, WINDOW)
    reference = quality.log_probabilities(load(), batches)
    four = stow.IntxConfig()
    methods: dict[str, Callable[[Any], Any]] = {
        "torchao, symmetric": partial(with_torchao, zero_point=False),
        "torchao, zero points": partial(with_torchao, zero_point=True),
        "Torchstow, no data": partial(stow.quantize_, config=four),
        "Torchstow, no data, zero points": partial(stow.quantize_, config=stow.IntxConfig(zero_point=True)),
        "Torchstow, no data, 8-bit embedding": partial(
            stow.quantize_, config={"*": four, "lm_head": stow.IntxConfig(8)}
        ),
        "Torchstow, calibrated": partial(stow.quantize_, config=four, calibration=samples),
    }
    for label, method in methods.items():
        if only in label:
            model, start = load(), time.process_time()
            method(model)
            seconds = time.process_time() - start
            kl, top1 = quality.agreement(model, batches, reference)
            # Sizes are for the checkpoint's own dtype, which is bfloat16.
            nbytes = file_size(model.bfloat16(), torch.save if "torchao" in label else stow.save)
            row = {"Method": label, "File (MB)": f"{nbytes / 1e6:.1f}", "KL": f"{kl:.3f}"}
            results.record(
                f"quality-{size}", row | {"Same top token": f"{top1:.1%}", "CPU seconds": f"{seconds:.0f}"}
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=["135M", "360M"])
    parser.add_argument("--only", default="", help="run only the methods with this in their name")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    for size in arguments.sizes:
        compare(size, arguments.only)


if __name__ == "__main__":
    main()
