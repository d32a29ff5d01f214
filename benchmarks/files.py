"""Loading, saving and converting checkpoints, beside the stock tools.

python -m benchmarks.files [load] [open] [save] [save-small] [convert] [gguf] [large] [million] [--folder DIR]

The first six are the default. ``large`` converts 10 GiB and needs 16 GiB of disk.
"""

import argparse
import gc
import os
import shutil
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import safetensors.torch
import torch

import torchstow as stow
from benchmarks import results
from torchstow import lab
from torchstow.formats.destinations import destination
from torchstow.formats.writer import Write
from torchstow.index.nodes import Stored

MIB = 1 << 20
MATRIX = (2048, 4096)  # 32 MiB of float32
LAZY: dict[str, Any] = {"mmap": True, "verify": False}


def race(
    runners: dict[str, Callable[[], Any]], rounds: int, between: Callable[[], Any] = gc.collect
) -> dict[str, float]:
    """Each runner's median seconds. They take turns, so that noise falls on all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in runners}
    for turn in range(rounds):
        for name in list(runners)[:: -1 if turn % 2 else 1]:
            between()
            start = time.perf_counter()
            result = runners[name]()
            seconds[name].append(time.perf_counter() - start)
            del result
    return {name: statistics.median(times) for name, times in seconds.items()}


def many(count: int) -> dict[str, torch.Tensor]:
    return {f"model.layers.{i}.mlp.weight": torch.ones(16, 16) for i in range(count)}


def write_large(path: Path, count: int, shape: tuple[int, int] = MATRIX) -> None:
    """A checkpoint of ``count`` matrices, of which only one is ever in memory."""
    matrix = torch.randn(shape)
    tree = {f"{i}.weight": Stored.lazy(matrix.dtype, shape, lambda: matrix) for i in range(count)}
    Write(tree, destination(path)).run()


def bench_load(folder: Path) -> None:
    print("load: 1 GiB that is in the page cache")
    path, seconds = folder / "big.pt", {}
    runners: dict[str, Callable[[], Any]] = {
        "torch.load": partial(torch.load, path),
        "stow.load": partial(stow.load, path),
        "torch.load(mmap=True)": partial(torch.load, path, mmap=True),
        "stow.load(mmap=True)": partial(stow.load, path, mmap=True),
        "stow.load(mmap=True, verify=False)": partial(stow.load, path, **LAZY),
    }
    for label, count, shape in (("32 MiB", 32, MATRIX), ("1 MiB", 1024, (512, 512))):
        write_large(path, count, shape)
        stow.verify(path)  # which brings it into the cache
        seconds[label] = race(runners, 5)
    for name, run in runners.items():
        row = {f"In tensors of {label} (ms)": f"{times[name] * 1e3:,.0f}" for label, times in seconds.items()}
        results.record("load", {"Call": name} | row | {"Memory (MiB)": f"{lab.probe(run).peak / MIB:,.0f}"})
    path.unlink()


def bench_open(folder: Path) -> None:
    print("open: microseconds a tensor")
    for count, rounds in ((10_000, 5), (100_000, 5)):
        state, zipped, flat = many(count), folder / "many.pt", folder / "many.safetensors"
        torch.save(state, zipped)
        safetensors.torch.save_file(state, flat)
        del state
        runners: dict[str, Callable[[], Any]] = {
            "torch.load(mmap=True)": partial(torch.load, zipped, mmap=True),
            "stow.load (zip)": partial(stow.load, zipped, **LAZY),
            "load_file": partial(safetensors.torch.load_file, flat),
            "stow.load (safetensors)": partial(stow.load, flat, **LAZY),
            "torch.load": partial(torch.load, zipped),
            "stow.load (zip, read and checked)": partial(stow.load, zipped),
        }
        times = race(runners, rounds)
        results.record(
            "open", {"Tensors": f"{count:,}"} | {n: f"{t / count * 1e6:.1f}" for n, t in times.items()}
        )


def synced(save: Callable[[Any, Path], Any], state: Any, path: Path) -> None:
    save(state, path)
    with open(path, "rb") as file:
        os.fsync(file.fileno())


def bench_save(folder: Path, small: bool = False) -> None:
    def clear() -> None:
        for path in folder.glob("out.*"):
            path.unlink()
        os.sync()
        gc.collect()

    state = many(10_000) if small else {f"w{i}": torch.randn(MATRIX) for i in range(16)}
    zipped, flat = folder / "out.pt", folder / "out.safetensors"
    runners: dict[str, Callable[[], Any]] = {
        "torch.save": partial(synced, torch.save, state, zipped),
        "stow.save (zip)": partial(stow.save, state, zipped),
        "save_file": partial(synced, safetensors.torch.save_file, state, flat),
        "stow.save (safetensors)": partial(stow.save, state, flat),
    }
    times = race(runners, 9 if small else 5, clear)
    print("save: seconds, to a new file that is synced")
    label = "10,000 of 1 KiB" if small else "16 of 32 MiB"
    results.record("save", {"Tensors": label} | {name: f"{t:.2f}" for name, t in times.items()})
    clear()


def stock_convert(source: Path, target: Path) -> None:
    state = torch.load(source, mmap=True)
    safetensors.torch.save_file({name: tensor.bfloat16() for name, tensor in state.items()}, target)


def our_convert(source: Path, target: Path, **options: Any) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", stow.PrecisionWarning)
        stow.convert(source, target, **options)


def bench_convert(folder: Path, gibibytes: int = 1) -> None:
    print(f"convert {gibibytes} GiB in 32 MiB tensors, .pt to safetensors: growth of peak resident memory")
    source, target = folder / "big.pt", folder / "big.safetensors"
    write_large(source, 32 * gibibytes)
    cases: dict[str, Callable[..., None]] = {
        f"stow.convert to bfloat16, {gibibytes} GiB": partial(our_convert, dtype=torch.bfloat16)
    }
    if gibibytes == 1:
        cases["load, cast, save_file"] = stock_convert
        cases["stow.convert with no cast"] = our_convert
        cases["stow.convert to 4 bits"] = partial(our_convert, quantize=stow.IntxConfig())
    for label, convert in cases.items():
        usage = lab.probe(convert, source, target)
        results.record("convert", {"Conversion": label, "Memory (MiB)": f"{usage.peak / MIB:,.0f}"})
        target.unlink()
    source.unlink()


def write_gguf(path: Path) -> None:
    """1 GiB in the shape of Llama-3.2-1B, with a vocabulary of its size and a mix of block types."""
    width, inner, depth, vocabulary = 2048, 8192, 16, 128_256
    writer = gguf.GGUFWriter(path, "llama")
    sizes = {"embedding_length": width, "feed_forward_length": inner, "block_count": depth}
    sizes |= {"context_length": 8192, "attention.head_count": 32, "attention.head_count_kv": 8}
    for key, size in sizes.items():
        writer.add_uint32(f"llama.{key}", size)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(tokens := list(map(str, range(vocabulary))))
    writer.add_token_merges([f"{token[:cut]} {token[cut:]}" for token in tokens[1000:] for cut in (-1, -2)])
    layer: dict[str, Any] = {
        "attn_norm": ("F32", width),
        "attn_q": ("Q4_K", width, width),
        "attn_k": ("Q4_K", width // 4, width),
        "attn_v": ("Q6_K", width // 4, width),
        "attn_output": ("Q5_0", width, width),
        "ffn_norm": ("F32", width),
        "ffn_gate": ("Q8_0", inner, width),
        "ffn_up": ("Q8_0", inner, width),
        "ffn_down": ("Q6_K", width, inner),
    }
    tensors: dict[str, Any] = {"token_embd": ("Q6_K", vocabulary, width), "output_norm": ("F32", width)}
    tensors |= {f"blk.{index}.{role}": form for index in range(depth) for role, form in layer.items()}
    for name, (type_name, *shape) in tensors.items():  # bytes under 32 make every scale small and finite
        kind = gguf.GGMLQuantizationType[type_name]
        *rows, nbytes = gguf.quant_shape_to_byte_shape(shape, kind)
        row = np.random.default_rng(0).integers(32, size=nbytes, dtype=np.uint8)
        writer.add_tensor(f"{name}.weight", np.broadcast_to(row, (*rows, nbytes)), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def bench_gguf(folder: Path) -> None:
    write_gguf(source := folder / "big.gguf")
    print(f"convert {source.stat().st_size / 1024 / MIB:.2f} GiB of GGUF: growth of peak resident memory")
    cases: dict[str, dict[str, Any]] = {
        "GGUF to a model's folder": {},
        "GGUF to a folder, dequantized to bfloat16": {"dequantize": True, "dtype": torch.bfloat16},
    }
    for label, options in cases.items():
        usage = lab.probe(partial(our_convert, **options), source, folder / "unpacked")
        results.record("convert", {"Conversion": label, "Memory (MiB)": f"{usage.peak / MIB:,.0f}"})
        shutil.rmtree(folder / "unpacked")
    source.unlink()


def bench_million(folder: Path) -> None:
    state = {f"model.layers.{i}.mlp.weight": torch.ones(4) for i in range(1_000_000)}
    for path in (folder / "million.pt", folder / "million.safetensors"):
        times = race({"save": partial(stow.save, state, path), "load": partial(stow.load, path)}, 1)
        results.record(
            "million", {"Format": path.suffix} | {f"{n} (s)": f"{t:.0f}" for n, t in times.items()}
        )


def main() -> None:
    parts: dict[str, Callable[[Path], None]] = {
        "load": bench_load,
        "open": bench_open,
        "save": bench_save,
        "save-small": partial(bench_save, small=True),
        "convert": bench_convert,
        "gguf": bench_gguf,
    }
    default = list(parts)
    parts |= {"large": partial(bench_convert, gibibytes=10), "million": bench_million}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=default)
    parser.add_argument("--folder", help="where to write; use a real disk, not tmpfs")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"{', '.join(unknown)}: choose from {', '.join(parts)}")
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        for part in args.parts:
            parts[part](Path(folder))


if __name__ == "__main__":
    main()
