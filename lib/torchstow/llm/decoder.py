"""``Decoder``: a text, the cache that goes with it, and the loop that adds one token at a time."""

import inspect
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from torchstow.errors import warn
from torchstow.llm import native_engine
from torchstow.llm.sampling import Sampler
from torchstow.quantize.observer import evaluating

# Running any causal language model of transformers through its own `forward`.


class EagerEngine:
    def __init__(self, model: Any) -> None:
        self._model, self._cache, self._length = model, None, 0
        accepted = inspect.signature(model.forward).parameters
        self._cache_name = next(
            (name for name in ("cache", "cache_params") if name in accepted), "past_key_values"
        )
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in accepted else {}

    def resume_at(self, shared: int) -> int:
        """Not every kind of cache can go back, so this one only carries on or starts again."""
        return shared if shared == self._length and self._cache is not None else 0

    def read(self, tokens: Sequence[int], position: int) -> Tensor:
        cache, self._cache = self._cache if position else None, None  # an error may leave it half written
        inputs = torch.tensor([tokens], device=self._model.device)
        with evaluating(self._model):
            result = self._model(inputs, use_cache=True, **{self._cache_name: cache}, **self._options)
        names = (self._cache_name, "cache", "past_key_values")
        self._cache = next((result[name] for name in names if name in result), None)
        if self._cache is None:
            raise ValueError(f"{type(self._model).__name__} returns no cache; use model.generate()")
        self._length = position + len(tokens)
        return result.logits[0, -1].float().cpu()


# `Decoder`: a text, the cache that goes with it, and the loop that adds one token at a time.


class Engine(Protocol):
    """What runs the model, and holds its keys and values."""

    def resume_at(self, shared: int) -> int:
        """Where a text can be taken up whose first ``shared`` tokens are in the cache."""

    def read(self, tokens: Sequence[int], position: int) -> Tensor:
        """Put tokens in the cache from ``position`` on, and return the float32 logits of the next."""


class Decoder:
    """Fast text generation on the CPU, one text at a time.

    A quantized Llama, Mistral, Qwen2, Qwen3 or SmolLM3 runs wholly in Torchstow's kernels. Nothing is
    compiled, mapped weights stay mapped, and the cache is float16. Any other causal language model of
    transformers runs through its own ``forward``, with a warning that says why.

    The cache carries over: a prompt that begins as the last text did, as the next turn of a chat does, is
    read only from where they part.

    Args:
        model: The language model. It is left as it was. If you change it, make a new decoder.
        max_length: The most tokens in a text, prompt included. The cache takes memory only as it fills.

    Attributes:
        native: Whether the kernels run the model.
        reused: How many tokens of the last prompt were already in the cache.

    >>> import transformers
    >>> sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    >>> model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=100, **sizes))
    >>> report = stow.quantize_(model, stow.IntxConfig(bits=4))
    >>> len(stow.Decoder(model).generate([5, 17, 3], max_new_tokens=8, temperature=0.8, seed=0))
    8
    """

    def __init__(self, model: Any, max_length: int = 2048) -> None:
        causal = isinstance(model, nn.Module) and getattr(model, "can_generate", lambda: False)()
        if not causal or model.config.is_encoder_decoder:
            raise ValueError(
                f"Decoder takes a causal language model of transformers, as AutoModelForCausalLM makes, and "
                f"{type(model).__name__} is none. For an encoder-decoder, use model.generate()."
            )
        if operator.index(max_length) < 4:
            raise ValueError(f"max_length must be at least 4, not {max_length}")
        if reason := native_engine.obstacle(model):
            warn(f"Decoder runs this model in PyTorch, no faster than model.generate(), as {reason}.")
        self.max_length, self.native, self.reused = max_length, not reason, 0
        self._engine: Engine = EagerEngine(model) if reason else native_engine.NativeEngine(model, max_length)
        self._vocabulary = len(model.get_input_embeddings().weight)
        self._text: list[int] = []  # the tokens that the cache holds

    def generate(
        self,
        prompt: Sequence[int] | Tensor,
        max_new_tokens: int,
        stop: int | Iterable[int] | None = None,
        *,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        seed: int | None = None,
    ) -> list[int]:
        """The tokens that follow ``prompt``.

        Args:
            prompt: Token ids, as a list or as a tensor of one text.
            max_new_tokens: The most to generate.
            stop: A token, or several, such as ``tokenizer.eos_token_id``. The result ends with the first.
            temperature: 0 takes the likeliest token, and more gives more variety. By default it is 0, or 1
                if ``top_p`` or ``top_k`` is given.
            top_p: Sample from the likeliest tokens that together have this much of the probability.
            top_k: Sample from this many of the likeliest. It applies before ``top_p``.
            seed: Makes sampling repeatable. By default it is drawn from PyTorch's generator.
        """
        options = {"temperature": temperature, "top_p": top_p, "top_k": top_k, "seed": seed}
        return list(self.stream(prompt, max_new_tokens, stop, **options))  # type: ignore[arg-type]

    def stream(
        self,
        prompt: Sequence[int] | Tensor,
        max_new_tokens: int | None = None,
        stop: int | Iterable[int] | None = None,
        *,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        seed: int | None = None,
    ) -> Iterator[int]:
        """As :meth:`generate`, but it yields each token as it is chosen, until the text is full."""
        tokens, sample = self._prompt(prompt), Sampler(temperature, top_k, top_p, seed)
        count = self.max_length - len(tokens) if max_new_tokens is None else operator.index(max_new_tokens)
        if count < 0:
            raise ValueError(f"max_new_tokens must not be negative, but is {count}")
        if len(tokens) + count > self.max_length:
            raise ValueError(
                f"{len(tokens)} + {count} tokens don't fit max_length={self.max_length}; raise it"
            )
        stops = set(_as_ids(() if stop is None else stop, "stop"))
        return itertools.islice(self._continuation(tokens, stops, sample), count)

    def _continuation(self, tokens: list[int], stops: set[int], sample: Sampler) -> Iterator[int]:
        logits = self.start(tokens)
        while True:
            text, token = self._text, sample(logits.numpy())
            tokens.append(token)
            yield token
            if token in stops:
                return
            # Another text may have used the cache while this one was paused.
            undisturbed = self._text is text and len(text) + 1 == len(tokens)
            logits = self.step(token) if undisturbed else self.start(tokens)

    def start(self, prompt: Sequence[int] | Tensor) -> Tensor:
        """Begin a text, and return the float32 logits of its next token."""
        tokens = self._prompt(prompt)
        # At least two are read, by the kernel that reads prompts. So a repeated prompt gives the same logits.
        pairs = zip(tokens[:-2], self._text, strict=False)
        shared = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
        self.reused = self._engine.resume_at(shared)
        self._text = tokens[: self.reused]
        return self._read(tokens[self.reused :])

    def step(self, token: int) -> Tensor:
        """Add a token to the text, and return the float32 logits of the next."""
        if not self._text:
            raise ValueError("call start() with a prompt first")
        if len(self._text) >= self.max_length:
            raise ValueError(f"the text has reached max_length={self.max_length}; raise it")
        return self._read(self._known([operator.index(token)]))

    def _read(self, tokens: list[int]) -> Tensor:
        text, self._text = self._text, []  # after an error or an interrupt, nothing counts as cached
        logits = self._engine.read(tokens, len(text))
        text += tokens
        self._text = text
        return logits

    def _prompt(self, prompt: Sequence[int] | Tensor) -> list[int]:
        tokens = _as_ids(prompt, "prompt")
        if not 0 < len(tokens) < self.max_length:
            raise ValueError(f"the prompt must have 1 to {self.max_length - 1} tokens, not {len(tokens)}")
        return self._known(tokens)

    def _known(self, tokens: list[int]) -> list[int]:
        if unknown := [token for token in tokens if not 0 <= token < self._vocabulary]:
            raise IndexError(
                f"Token {unknown[0]} is not among the model's {self._vocabulary}. Use the model's tokenizer."
            )
        return tokens


def _as_ids(given: Any, name: str) -> list[int]:
    ids = given.tolist() if hasattr(given, "tolist") else given
    ids = list(ids) if isinstance(ids, Iterable) else [ids]
    if len(ids) == 1 and isinstance(ids[0], list):  # a batch of one, as tokenizers return
        (ids,) = ids
    try:
        return [operator.index(token) for token in ids]
    except TypeError:
        raise TypeError(
            f"{name} must be the token ids of one text, as in tokenizer(text)['input_ids'], and not "
            f"{type(given).__name__} of {type(ids[0]).__name__}."
        ) from None
