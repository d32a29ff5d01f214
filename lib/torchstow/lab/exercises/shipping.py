"""The checks for the track "Shipping"."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import torchstow as stow
from torchstow.lab.exercises import checker
from torchstow.lab.model import tokens


@checker
def check_float_folder(folder: str | Path) -> None:
    config = Path(folder, "config.json")
    assert config.is_file(), "Give the path of a folder, and convert the whole folder, not just its weights."
    assert "quantization_config" not in config.read_text("utf-8"), "It is still quantized."


@checker
def check_dynamic_shapes(dynamic_shapes: Any) -> None:
    class Doubler(nn.Module):  # it takes what the lesson's model takes, and is far quicker to export
        def forward(self, tokens: Tensor) -> Tensor:
            return 2 * tokens

    program = torch.export.export(Doubler(), (tokens(2, 16),), dynamic_shapes=dynamic_shapes).module()
    for batch, length, hint in [(2, 1024, "Raise the length's max."), (5, 16, "Name the batch's size too.")]:
        try:
            program(tokens(batch, length))
        except (AssertionError, RuntimeError):
            raise AssertionError(f"It refuses {batch} x {length} tokens. {hint}") from None


@checker
def check_narrow_export(
    result: stow.ExportReport, *, example: tuple[Tensor], first: stow.ExportReport
) -> None:
    assert isinstance(result, stow.ExportReport), "Give the report that stow.export returns."
    output = torch.export.load(result.path).module()(*example)
    assert output.dtype == torch.bfloat16, "It computes in another dtype. Pass dtype= to load_model."
    assert 0.99 < result.nbytes / first.nbytes < 1.01, "Quantize it as above, with the same config."


@checker
def check_nearest(nearest: Callable[[str, list[str]], Any]) -> None:
    pages = ["Tune a guitar", "Resume an interrupted training run", "Bake a loaf of bread"]
    found = nearest("Restart my training", pages)
    assert isinstance(found, str), "Return the page itself."
    assert found == pages[1], "Take the page with the largest product."
    assert nearest("A recipe for bread", pages) == pages[2], "Embed the query that you are given."


@checker
def check_divide(divide: Callable[[Tensor, Tensor], Any]) -> None:
    result = divide(torch.tensor([5, -5]), torch.tensor([3, 3])).tolist()
    assert result != [1, -2], "That rounds down. The old division rounded toward zero."
    assert result == [1, -1], f"5 and -5 over 3 gave {result}. torch.div takes a rounding_mode."


@checker
def check_cache_bytes(per_token: int, *, config: Any) -> None:
    per_head = 4 * config.num_hidden_layers * config.head_dim
    assert per_token != per_head * config.num_attention_heads, "Heads share keys. Use num_key_value_heads."
    assert per_token == per_head * config.num_key_value_heads, (
        "Count every layer, a key and a value of head_dim numbers for each head, and 2 bytes for a number."
    )
