"""Export a whole language model to each target, and run each artifact in a fresh process.

python -m benchmarks.export
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import torchstow as stow
from benchmarks import results

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = {
    "torch": "model.pt2",
    "aoti": "compiled.pt2",
    "executorch": "model.pte",
    "onnx": "model.onnx",
    "gguf": "model.gguf",
}
EXAMPLE_LENGTH, FRESH_LENGTH, MAX_LENGTH = 32, 100, 256

# Each defines `run` from `path` as a deployment would: without transformers, and mostly without us.
LOADERS = {
    "torch": """
import torchstow
program = torch.export.load(path).module()
run = lambda tokens: program(tokens, use_cache=False)["logits"]
""",
    "aoti": """
import torchstow, torch._inductor
program = torch._inductor.aoti_load_package(path)
run = lambda tokens: program(tokens, use_cache=False)["logits"]
""",
    "executorch": """
from executorch.runtime import Runtime
program = Runtime.get().load_program(path)
method = program.load_method("forward")
run = lambda tokens: method.execute([tokens, False])[0]
""",
    "onnx": """
import onnxruntime
session = onnxruntime.InferenceSession(path)
run = lambda tokens: torch.from_numpy(session.run(None, {"input_ids": tokens.numpy()})[0])
""",
    "gguf": """
import llama_cpp
threads = dict.fromkeys(("n_threads", "n_threads_batch"), torch.get_num_threads())
llama = llama_cpp.Llama(path, logits_all=True, verbose=False, **threads)
def run(tokens):
    llama.reset()
    llama.eval(tokens[0].tolist())
    return torch.from_numpy(llama.scores[None, : tokens.shape[1]].copy())
""",
}
FRESH = """
import sys, torch
path, exchange = sys.argv[1:]
{loader}
torch.save(run(torch.load(exchange)), exchange)
"""


def load(name: str) -> tuple[nn.Module, Any, Tensor]:
    """The 4-bit model in float32, its tokenizer, and some text for it."""
    from huggingface_hub import hf_hub_download
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    from torchstow.lab import quality

    config = AutoConfig.from_pretrained(name)
    model = stow.load_model(
        lambda: AutoModelForCausalLM.from_config(config, dtype=torch.float32),
        hf_hub_download(name, "model.safetensors"),
        dtype=torch.float32,
        quantize=stow.IntxConfig.for_executorch(),
    )
    tokenizer = AutoTokenizer.from_pretrained(name)
    (text,) = quality.token_batches(tokenizer, quality.evaluation_text(), 1)
    return model.eval(), tokenizer, text


def export(model: nn.Module, tokenizer: Any, example: Tensor, target: str, path: Path) -> None:
    before = sum(os.times()[:4])
    report = stow.export(
        model,
        (example,),
        path,
        target=target,  # type: ignore[arg-type]
        kwargs={"use_cache": False},
        dynamic_shapes={"input_ids": {1: torch.export.Dim("length", max=MAX_LENGTH)}, "use_cache": None},
        tokenizer=tokenizer if target == "gguf" else None,
    )
    row = {
        "Target": target,
        "File (MB)": f"{report.nbytes / 1e6:.1f}",
        "Error at export": f"{report.error:.2g}",
    }
    results.record("export", row | {"Export (CPU s)": f"{sum(os.times()[:4]) - before:.0f}"})


def compare_fresh(target: str, path: Path, tokens: Tensor, expected: Tensor) -> None:
    exchange = path.with_suffix(".io")
    torch.save(tokens.clone(), exchange)
    command = [sys.executable, "-c", FRESH.format(loader=LOADERS[target]), str(path), str(exchange)]
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        sys.exit(f"{path} did not run in a fresh process:\n{done.stderr}")
    logits = torch.load(exchange)
    exchange.unlink()
    error = (logits - expected).norm() / expected.norm()
    wanted, got = expected.log_softmax(-1), logits.log_softmax(-1)
    kl = (wanted.exp() * (wanted - got)).sum(-1).mean()
    same = int((logits.argmax(-1) == expected.argmax(-1)).sum())
    row = {"Target": target, "Error in a fresh process": f"{error:.2g}", "KL": f"{kl:.2g}"}
    results.record("export", row | {"Same top token": f"{same} of {tokens.numel()}"})


def time_interleaved(runs: dict[str, Callable[[Tensor], Any]], tokens: Tensor, rounds: int = 7) -> None:
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds + 1):
        for name, run in runs.items():
            time.sleep(0.1)  # each runtime has its own threads, which spin for a while after a call
            start = time.perf_counter()
            run(tokens)
            seconds[name].append(time.perf_counter() - start)
    for name, (_warm_up, *times) in seconds.items():
        cell = {f"{tokens.numel()} tokens (ms)": f"{statistics.median(times) * 1e3:.0f}"}
        results.record("export-speed", {"Target": name} | cell)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--targets", nargs="+", choices=list(FILES), default=list(FILES))
    parser.add_argument(
        "--steps", nargs="+", choices=["export", "fresh", "time"], default=["export", "fresh", "time"]
    )
    parser.add_argument("--folder", type=Path, help="keep the artifacts here, for later steps")
    options = parser.parse_args()
    model, tokenizer, text = load(options.model)
    tokens = text[:, -FRESH_LENGTH:].contiguous()
    runs: dict[str, Callable[[Tensor], Any]] = {"eager": lambda tokens: model(tokens, use_cache=False).logits}
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.folder or Path(temporary)
        folder.mkdir(exist_ok=True)
        for target in options.targets:
            path = folder / FILES[target]
            if "export" in options.steps:
                export(model, tokenizer, text[:, :EXAMPLE_LENGTH], target, path)
            if "fresh" in options.steps:
                compare_fresh(target, path, tokens, runs["eager"](tokens))
            if "time" in options.steps:
                scope: dict[str, Any] = {"torch": torch, "path": str(path)}
                exec(LOADERS[target], scope)
                runs[target] = scope["run"]
        if "time" in options.steps:
            for length in (8, FRESH_LENGTH):
                time_interleaved(runs, tokens[:, :length].contiguous())


if __name__ == "__main__":
    main()
