"""Greedy decoding in any runtime, as a function that tells when its tokens came."""

import itertools
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from benchmarks import random_llama, smollm
from torchstow.llm.runner import shared_length

#: Decodes so many tokens after a prompt. The times that it returns run from the first token to the last.
Timer = Callable[[list[int], int], list[float]]
#: OpenVINO's converter needs an older transformers, which ``make bench`` puts here.
_OPTIMUM = Path(sys.prefix, "optimum")


def timer_of(stream: Callable[[list[int]], Iterator[int]]) -> Timer:
    return lambda prompt, count: [time.perf_counter() for _ in itertools.islice(stream(prompt), count)]


def _for_openvino(size: str, group_size: int) -> Path:
    """Symmetric 4 bits in every matrix, the head too. A ``group_size`` of -1 is one scale for each row."""

    def write(folder: Path) -> None:
        command = "optimum.commands.optimum_cli export openvino --task text-generation-with-past"
        options = f"--weight-format int4 --sym --ratio 1 --all-layers --group-size {group_size}"
        paths = ["-m", str(random_llama.in_float(size)), str(folder)]
        arguments = [sys.executable, "-m", *command.split(), *options.split(), *paths]
        subprocess.run(arguments, check=True, env=os.environ | {"PYTHONPATH": str(_OPTIMUM)})

    return smollm.kept(f"openvino-{size}-{group_size}", write)


def openvino(size: str, group_size: int) -> Timer:
    """OpenVINO GenAI, on a random model of that size."""
    import openvino
    import openvino_genai

    folder = _for_openvino(size, group_size)
    pipeline = openvino_genai.LLMPipeline(folder, "CPU", INFERENCE_NUM_THREADS=torch.get_num_threads())

    def timer(prompt: list[int], count: int) -> list[float]:
        tokens = openvino.Tensor(torch.tensor([prompt]).numpy())
        start = time.perf_counter()
        result = pipeline.generate(tokens, max_new_tokens=count, ignore_eos=True, do_sample=False)
        return [start + result.perf_metrics.get_ttft().mean / 1e3, time.perf_counter()]

    return timer


def _for_onnxruntime(size: str, group_size: int) -> Path:
    """4 bits in every product, with int8 activations, and logits for a prompt's last token only."""

    def write(folder: Path) -> None:
        command = "onnxruntime_genai.models.builder -p int4 -e cpu"
        options = f"--extra_options block_size={group_size} accuracy_level=4 prune_lm_head=true"
        paths = ["-i", str(random_llama.in_float(size)), "-o", str(folder), "-c", f"{folder}-cache"]
        subprocess.run([sys.executable, "-m", *command.split(), *paths, *options.split()], check=True)

    return smollm.kept(f"onnxruntime-{size}-{group_size}", write)


def onnxruntime(size: str, group_size: int, max_length: int) -> Timer:
    """ONNX Runtime GenAI. As in ``Decoder``, the part of a prompt that is in the cache is not read again."""
    import onnxruntime_genai as genai

    config = genai.Config(str(_for_onnxruntime(size, group_size)))
    threads = {"intra_op_num_threads": torch.get_num_threads()}
    config.overlay(json.dumps({"model": {"decoder": {"session_options": threads}}}))
    options = genai.GeneratorParams(model := genai.Model(config))
    options.set_search_options(max_length=max_length, min_length=max_length, do_sample=False)
    generator = genai.Generator(model, options)

    def stream(prompt: list[int]) -> Iterator[int]:
        generator.rewind_to(shared := shared_length(prompt[:-2], generator.get_sequence(0).tolist()))
        generator.append_tokens(prompt[shared:])
        while True:
            generator.generate_next_token()
            yield generator.get_next_tokens()[0]

    return timer_of(stream)
