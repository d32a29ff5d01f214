"""Generating text at the speed of the kernels: a static cache, and one layer compiled by AOTInductor.

In eager transformers, a small quantized model spends most of each token in Python. This recipe removes
that in three moves:

1. Keys and values live in buffers that are allocated once.
2. One decoder layer is exported and compiled, for one token, with the length so far as its dynamic size.
3. Its weights are *inputs*. So the same code serves every layer, compiling takes as long for 30 layers as
   for one, and mapped weights stay mapped.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchstow._private.compiled_step import compile_flat
from torchstow.quant.backends import native
from torchstow.quant.tensor import IntxTensor

_ATTENTION = "torchstow_static_cache"


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    static: Any,
    scaling: float,
    **options: Any,
) -> tuple[Tensor, None]:
    """One token's attention, in the form that transformers calls. ``query`` is (1, heads, 1, size)."""
    for option in ("sliding_window", "softcap", "s_aux"):
        if options.get(option) is not None:
            raise ValueError(f"Decoder knows only plain attention, not {option}; use model.generate()")
    keys, values, positions = static
    length = positions.shape[0]
    keys = keys.index_copy_(1, positions[-1:], key[0])[:, :length]  # (key heads, length, size)
    values = values.index_copy_(1, positions[-1:], value[0])[:, :length]
    grouped = query.reshape(keys.shape[0], -1, query.shape[-1])  # the query heads that share a key head
    # Inductor fuses these products and sums into loops. For one token, calling a matmul costs more.
    weights = ((grouped[:, :, None] * keys[:, None]).sum(-1) * scaling).softmax(-1)
    out = (weights[..., None] * values[:, None]).sum(-2)
    return out.reshape(1, 1, query.shape[1], -1), None


def _flatten(layer: nn.Module) -> tuple[list[Tensor], tuple[Any, ...]]:
    """A layer's weights as plain tensors, and the form that puts them together again."""
    tensors, form = [], []
    for name, weight in itertools.chain(layer.named_parameters(), layer.named_buffers()):
        fields, context = weight.__tensor_flatten__() if isinstance(weight, IntxTensor) else ([], None)
        parts = [getattr(weight, field) for field in fields] or [weight.detach()]
        tensors += parts
        form.append((name, tuple(fields), context, tuple((p.shape, p.stride(), p.dtype) for p in parts)))
    return tensors, tuple(form)


def _settings(layer: nn.Module) -> tuple[Any, ...]:
    """What else compiling bakes in. Some models, for example, leave rotation out of every fourth layer."""
    return tuple(
        (type(module), name, value)
        for module in layer.modules()
        for name, value in vars(module).items()
        if name != "layer_idx" and not name.startswith("_") and isinstance(value, int | float | str | None)
    )


class _LayerStep(nn.Module):
    """One token through a decoder layer, as a function of plain tensors."""

    def __init__(self, layer: nn.Module, form: tuple[Any, ...]) -> None:
        super().__init__()
        self.layer, self.form = [layer], form  # in a list, so that export does not take its weights

    def forward(
        self, hidden: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, state: list[Tensor]
    ) -> Tensor:
        keys, values, *tensors = state
        weights = {}
        for name, fields, context, _ in self.form:
            parts = {field: tensors.pop(0) for field in fields}
            weights[name] = (
                IntxTensor.__tensor_unflatten__(parts, context, None, None) if parts else tensors.pop(0)
            )
        options = {"position_embeddings": (cos, sin), "static": (keys, values, positions)}
        return torch.func.functional_call(self.layer[0], weights, (hidden,), options)


class Decoder:
    """Fast greedy generation on the CPU from a Llama-style transformers model, quantized or not.

    Making one compiles for about half a minute, and needs a C++ compiler. It serves one text at a time.

    Args:
        model: A causal language model, such as SmolLM2, Llama or Qwen. It is left as it was.
        max_length: The most tokens in a text, prompt included.

    Raises:
        ValueError: If the model is built differently, so that the compiled steps don't give its logits.
    """

    @torch.no_grad()
    def __init__(self, model: Any, max_length: int = 2048) -> None:
        if max_length < 4:
            raise ValueError(f"max_length must be at least 4, not {max_length}")
        self._model, self._body, self.max_length = model, model.base_model, max_length
        if not all(hasattr(self._body, part) for part in ("embed_tokens", "rotary_emb", "layers", "norm")):
            raise ValueError(f"{type(model).__name__} is not built like Llama; use model.generate()")
        if getattr(self._body.rotary_emb, "rope_type", None) in ("dynamic", "longrope"):
            raise ValueError("this model's rotations change with the text's length; use model.generate()")
        self._positions = torch.arange(max_length)
        like = torch.empty(0, dtype=model.dtype)
        self._cos, self._sin = (
            t[0, :, None, None] for t in self._body.rotary_emb(like, self._positions[None])
        )

        # One spare slot keeps every slice of the cache strided alike, even the longest.
        _, seen = self._read([0])
        self._states = [
            [new.new_empty(len(new), max_length + 1, new.shape[-1]) for new in pair] for pair in seen
        ]
        self._steps, compiled = [], {}
        for layer, state in zip(self._body.layers, self._states, strict=False):
            tensors, form = _flatten(layer)
            state += tensors
            kind = (form, _settings(layer))
            if kind not in compiled:
                compiled[kind] = self._compile(_LayerStep(layer, form), state)
            self._steps.append(compiled[kind])
        self._check()

    def generate(self, prompt: Sequence[int], max_new_tokens: int, stop: int | None = None) -> list[int]:
        """The tokens that follow ``prompt``, up to and including ``stop``."""
        if len(prompt) + max_new_tokens > self.max_length:
            raise ValueError(
                f"{len(prompt)} + {max_new_tokens} tokens don't fit max_length={self.max_length}; raise it"
            )
        tokens = []
        for token in itertools.islice(self.stream(prompt), max_new_tokens):
            tokens.append(token)
            if token == stop:
                break
        return tokens

    def stream(self, prompt: Sequence[int]) -> Iterator[int]:
        """Yield the tokens that follow ``prompt``, until the text is ``max_length`` long."""
        logits = self.start(prompt)
        while True:
            token = int(logits.numpy().argmax())
            yield token
            if self._length + 1 >= self.max_length:
                return
            logits = self.step(token)

    @torch.inference_mode()
    def start(self, prompt: Sequence[int]) -> Tensor:
        """Begin a text, and return the float32 logits of its next token. The prompt runs in eager."""
        if not 0 < len(prompt) < self.max_length:
            raise ValueError(f"the prompt must have 1 to {self.max_length - 1} tokens, not {len(prompt)}")
        logits, seen = self._read(prompt)
        self._length = len(prompt)
        for state, pair in zip(self._states, seen, strict=True):
            for buffer, new in zip(state, pair, strict=False):
                buffer[:, : self._length] = new
        return logits

    @torch.inference_mode()
    def step(self, token: int) -> Tensor:
        """Add a token to the text, and return the float32 logits of the next."""
        if self._length == 0:
            raise ValueError("call start() with a prompt first")
        if self._length >= self.max_length:
            raise ValueError(f"the text has reached max_length={self.max_length}; raise it")
        hidden, place = self._embed(token), self._place(self._length)
        for run, state in zip(self._steps, self._states, strict=True):
            (hidden,) = run([hidden, *place, *state])
        self._length += 1
        return self._logits(hidden)

    def _embed(self, token: int) -> Tensor:
        return self._body.embed_tokens(torch.tensor([[token]]))

    def _place(self, position: int) -> tuple[Tensor, Tensor, Tensor]:
        return self._cos[position], self._sin[position], self._positions[: position + 1]

    def _logits(self, hidden: Tensor) -> Tensor:
        return self._model.lm_head(self._body.norm(hidden))[0, 0].float()

    def _read(self, prompt: Sequence[int]) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
        result = self._model(torch.as_tensor(prompt)[None], use_cache=True, logits_to_keep=1)
        cache = getattr(result, "cache", None) or result.past_key_values  # its name in older releases
        seen = [(layer.keys[0], layer.values[0]) for layer in cache.layers]
        return result.logits[0, 0].float(), seen

    def _compile(self, step: _LayerStep, state: list[Tensor]) -> Any:
        import transformers

        example = (self._embed(0), *self._place(min(128, self.max_length - 2)), state)
        length = torch.export.Dim("length", min=2, max=self.max_length)
        shapes = (None, None, None, {0: length}, [None] * len(state))
        transformers.AttentionInterface.register(_ATTENTION, _attend)
        before = self._model.config._attn_implementation
        self._model.set_attn_implementation(_ATTENTION)
        try:
            program = torch.export.export(step, example, dynamic_shapes=shapes)
        finally:
            self._model.set_attn_implementation(before)
        return compile_flat(program, direct=bool(native.available_paths()))

    def _check(self) -> None:
        """Refuse a model that does more than call these parts in turn, such as scaling its logits.

        Each part starts from the model's own values: over many layers, rounding differences grow large.
        """
        outputs: list[Tensor] = []
        hooks = [
            layer.register_forward_hook(lambda _, __, out: outputs.append(out[:, -1:]))
            for layer in self._body.layers
        ]
        try:
            logits = self.start([1, 2, 3])
        finally:
            for hook in hooks:
                hook.remove()
        self._length = 0
        inputs = [self._embed(3), *outputs]
        found = [
            run([hidden, *self._place(2), *state])[0]
            for run, hidden, state in zip(self._steps, inputs, self._states, strict=False)
        ]
        for got, expected in zip([*found, self._logits(inputs[-1])], [*outputs, logits], strict=True):
            error = float((got - expected).float().norm() / expected.float().norm())
            if not error < 0.1:
                raise ValueError(
                    f"{type(self._model).__name__} is not built like Llama: a compiled step is off by "
                    f"{error:.0%}; use model.generate()"
                )
