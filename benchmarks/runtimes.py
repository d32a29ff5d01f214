"""Greedy decoding in any runtime, as a function that tells when its tokens came."""

import itertools
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

#: Decodes so many tokens after a prompt. The times that it returns run from the first token to the last.
Timer = Callable[[list[int], int], list[float]]


def timer_of(stream: Callable[[list[int]], Iterator[int]]) -> Timer:
    return lambda prompt, count: [time.perf_counter() for _ in itertools.islice(stream(prompt), count)]


def openvino(file: Path) -> Timer:
    """OpenVINO GenAI on a GGUF file, whose codes it keeps."""
    import openvino
    import openvino_genai

    pipeline = openvino_genai.LLMPipeline(file, "CPU", INFERENCE_NUM_THREADS=torch.get_num_threads())

    def timer(prompt: list[int], count: int) -> list[float]:
        tokens = openvino.Tensor(torch.tensor([prompt]).numpy())
        start = time.perf_counter()
        result = pipeline.generate(tokens, max_new_tokens=count, ignore_eos=True, do_sample=False)
        return [start + result.perf_metrics.get_ttft().mean / 1e3, time.perf_counter()]

    return timer
