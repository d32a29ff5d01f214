"""The checks for the track "Making it smaller"."""

from collections.abc import Callable
from typing import Any

from torch import nn

import torchstow as stow
from torchstow.lab.exercises import checker
from torchstow.lab.model import tiny_transformer


@checker
def check_bits_per_weight(bits: float) -> None:
    assert abs(bits - 3) > 0.06, "The scale and the zero point take room too."
    assert abs(bits - 3.25) > 0.06, "That counts the scale. Add the zero point."
    assert abs(bits - 3.375) < 0.03, "Share what a group stores among its 64 weights, and add the code."


@checker
def check_recipe(recipe: Any) -> None:
    stow.quantize_(model := tiny_transformer(), recipe)
    layers: list[Any] = [model.blocks[0].down, model.blocks[0].up, model.embed]
    down, up, embedding = (
        layer.weight.config.bits if isinstance(layer.weight, stow.IntxTensor) else 32 for layer in layers
    )
    assert down == 6, f"The layers called down got {down} bits. Give that name a config."
    assert up == 4, f"The other layers got {up} bits. Add a pattern that matches them all."
    assert embedding == 4, f'The embedding got {embedding} bits. Name it, as "embed", or use "**".'


@checker
def check_story(story: Callable[[int], Any]) -> None:
    first = story(1)
    assert isinstance(first, str), "Return text. The decoder gives text if its prompt is text."
    assert first != story(2), "Two seeds give the same text. Pass a temperature above 0."
    assert first == story(1), "One seed gives two texts. Pass it on as seed=."


@checker
def check_power(power: float) -> None:
    assert abs(power - 1) < 0.01, "The inputs are still uneven. What makes each one's size 1?"


@checker
def check_budget(config: Any, *, trial: Callable[[Any], tuple[float, Any]], to_beat: float) -> None:
    assert isinstance(config, stow.IntxConfig | dict), "Give an IntxConfig, or a dict of them."
    megabytes, result = trial(config)
    print(f"{megabytes:.1f} MB, {result}")
    assert megabytes < 95, "That is over 95 MB. How many bits did the head get?"
    assert result.kl < 0.7 * to_beat, "It fits, but you can do better. Spread the bits more evenly."


@checker
def check_finer(config: Any, *, moved_by: Callable[[stow.IntxConfig], float], at_four: float) -> None:
    assert isinstance(config, stow.IntxConfig), "Give an IntxConfig."
    assert moved_by(config) < 0.2 * at_four, "Still too far. Give those matrices finer steps."


@checker
def check_rate(tokens_a_second: float) -> None:
    assert abs(tokens_a_second - 15) > 0.1, "The scales are read too. They add half a bit to each weight."
    assert abs(tokens_a_second - 60e9 / (8e9 * 4.5 / 8)) < 0.5, (
        "Each token reads every weight once. Divide the speed by the model's bytes."
    )


@checker
def check_ridge(tokens: float) -> None:
    assert abs(tokens - 16) > 0.5, (
        "That is where they meet in operations a byte. How many does a token bring?"
    )
    assert abs(tokens - 9) > 0.2, "Each weight takes a product and a sum, which are two operations."
    assert abs(tokens - 4) > 0.1, "The scales are fetched too, so a weight takes 4.5 bits."
    assert abs(tokens - 4.5) < 0.1, "Divide the peak by the bandwidth, and that by one token's intensity."


@checker
def check_q6_k(bits: float) -> None:
    assert abs(bits - 6.5) > 0.01, "Count the float16 too: 256 weights share its 16 bits."
    assert abs(bits - 6.5625) < 0.01, "Count the scales: add each one's bits over its weights."


@checker
def check_within_error(small: Any, *, model: Any, fresh: Any) -> None:
    assert isinstance(small, nn.Module), "Give the model that shrink_ changed, not the report."
    error = stow.compare(model, small, fresh).error
    assert error < 0.026, f"The outputs moved by {error:.1%}, which is more than 2%."
    assert error > 0.008, f"The outputs moved by only {error:.2%}, so it can be smaller."
