"""What ``load_model`` costs in memory on a model from the Hub, beside PyTorch's own recipes.

python -m benchmarks.models
"""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download

import torchstow as stow
from benchmarks import results
from torchstow import lab

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIB = 1 << 20


def build() -> Any:
    import transformers

    config = transformers.AutoConfig.from_pretrained(NAME, local_files_only=True)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def warm_up() -> None:
    with torch.device("meta"):
        build()


def from_pretrained(folder: Path) -> Any:
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def warm_up_transformers(folder: Path) -> None:
    """Load a toy of the same class, so that lazy imports are not counted."""
    import transformers

    from torchstow import hf

    config = transformers.AutoConfig.from_pretrained(NAME, num_hidden_layers=1, vocab_size=64)
    hf.quantize_(toy := transformers.AutoModelForCausalLM.from_config(config), stow.IntxConfig())
    toy.save_pretrained(folder)
    from_pretrained(folder)


def record(name: str, usage: lab.Usage) -> None:
    figures = {"Anonymous (MiB)": usage.anonymous, "Peak (MiB)": usage.peak}
    row = {"Method": name} | {k: f"{v / MIB:.1f}" for k, v in figures.items()}
    results.record("models", row | {"Time (s)": f"{usage.seconds:.2f}"})


def build_then_copy(path: Path) -> Any:
    model = build()
    model.load_state_dict(torch.load(path), strict=False)  # the file omits the tied head
    return model


def meta_then_assign(path: Path, mmap: bool) -> Any:
    """PyTorch's own recipe, and the two repairs that this model needs afterwards."""
    with torch.device("meta"):
        model = build()
    model.load_state_dict(torch.load(path, mmap=mmap), strict=False, assign=True)
    model.tie_weights()
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    return model


def main() -> None:
    lab.require(hub=NAME)  # downloads the config too
    source = Path(hf_hub_download(NAME, "model.safetensors"))
    with tempfile.TemporaryDirectory() as folder:
        stow.convert(source, packed := Path(folder) / "4bit.pt", quantize=stow.IntxConfig())
        stow.convert(source, zipped := Path(folder) / "model.pt")
        for path in (zipped, packed):
            stow.verify(path)  # which brings it into the page cache
        load_model = partial(stow.load_model, build)
        runs = {
            "build, then load_state_dict": partial(build_then_copy, zipped),
            "meta, then assign": partial(meta_then_assign, zipped, mmap=False),
            "load_model": partial(load_model, zipped),
            "meta, mmap, then assign": partial(meta_then_assign, zipped, mmap=True),
            "load_model(mmap=True)": partial(load_model, zipped, mmap=True),
            "load_model(mmap=True, verify=False)": partial(load_model, zipped, mmap=True, verify=False),
            "load_model(dtype=float32)": partial(load_model, zipped, dtype=torch.float32),
            "load_model(quantize=4 bits)": partial(load_model, zipped, quantize=stow.IntxConfig()),
            "load_model of the 4-bit file": partial(load_model, packed),
        }
        print(
            f"files: {source.stat().st_size / 1e6:.1f} MB, and at 4 bits {packed.stat().st_size / 1e6:.1f} MB"
        )
        for name, run in runs.items():
            record(name, lab.probe(run, setup=warm_up))
        stow.convert(source.parent, f"{folder}/small/", quantize=stow.IntxConfig())
        toy = partial(warm_up_transformers, Path(folder, "toy"))
        record(
            "from_pretrained of the 4-bit folder",
            lab.probe(from_pretrained, Path(folder, "small"), setup=toy),
        )


if __name__ == "__main__":
    main()
