"""Mistral: Llama, with an optional sliding window in every layer."""

from dataclasses import replace

from torchstow.llm.architectures.llama import LLAMA

MISTRAL = replace(
    LLAMA, name="Mistral", model_type="mistral", window=lambda config, index: config.sliding_window
)
