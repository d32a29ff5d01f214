"""``Decoder``: read a prompt, then add one token at a time."""

import itertools
import operator
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from torch import Tensor, nn

from torchstow._torch.watcher import Watcher
from torchstow.errors import warn
from torchstow.llm import tokenizing
from torchstow.llm.architectures.registry import UnsupportedModel
from torchstow.llm.eager_engine import EagerEngine
from torchstow.llm.native_engine import NativeEngine, NativeModel
from torchstow.llm.sampling import Sampler, Sampling, stop_tokens

_DEFAULT_LENGTH = 2048  # for a model that states no context, such as Mamba


class Engine(Protocol):
    """What runs the model on one text, and holds that text's cache."""

    tokens: list[int]  #: those in the cache. The decoder keeps this list.

    def can_resume(self, position: int, length: int) -> bool:
        """Whether the cache up to ``position`` can serve a new prompt of ``length`` tokens."""

    def read(self, text: list[int], position: int) -> Tensor:
        """Add the text from ``position`` on to the cache. Return the next float32 logits, on the CPU."""


@dataclass
class _Text:
    """A text in progress. If it loses its engine, or the model changes, it is read again."""

    tokens: list[int]
    engine: Engine | None = None
    model_version: int = 0


class Decoder:
    """Fast text generation, with the results of the model's own ``forward`` and ``generation_config``.

    A quantized Llama, Mistral, Qwen2, Qwen3 or SmolLM3 on the CPU runs wholly in Torchstow's kernels. Nothing
    is compiled, no weight is copied, and the cache is float16. Any other causal language model of
    transformers runs through its own ``forward``, with a warning that says why. So does one that has forward
    hooks, or is on a GPU.

    The cache carries over: a prompt that begins as the last text did, as the next turn of a chat does, is
    read only from where they part. If the model has changed since, it is read anew. Threads may share a
    decoder: each text in progress has a cache of its own.

    Args:
        model: The language model. It is left as it was.
        max_length: The most tokens in a text, prompt included. The model's own context is the default, and
            is never passed. The cache takes memory only as it fills.
        tokenizer: The model's tokenizer. With it, a decoder takes and gives text, and can :meth:`chat`.

    Attributes:
        messages: The conversation, as dicts with a ``role`` and a ``content``. You may change it: begin it
            with a ``system`` message, or clear it to start again.
        native: Whether the kernels run the model.
        reused: How many tokens of the last prompt were already in the cache.

    >>> import transformers
    >>> sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    >>> model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=100, **sizes))
    >>> report = stow.quantize_(model, stow.IntxConfig(bits=4))
    >>> len(stow.Decoder(model).generate([5, 17, 3], max_new_tokens=8, stop=(), temperature=0.8, seed=0))
    8
    """

    def __init__(self, model: Any, max_length: int | None = None, *, tokenizer: Any = None) -> None:
        causal = isinstance(model, nn.Module) and getattr(model, "can_generate", lambda: False)()
        if not causal or model.config.is_encoder_decoder:
            raise ValueError(
                f"Decoder takes a causal language model of transformers, as AutoModelForCausalLM makes, and "
                f"{type(model).__name__} is none. For an encoder-decoder, use model.generate()."
            )
        if max_length is not None and operator.index(max_length) < 4:
            raise ValueError(f"max_length must be at least 4, not {max_length}")
        self._context = max(getattr(model.config.get_text_config(), "max_position_embeddings", 0) or 0, 0)
        self.max_length: int = min(filter(None, (max_length, self._context)), default=_DEFAULT_LENGTH)
        self.native, self.reused = True, 0
        self.messages: list[dict[str, Any]] = []
        self._tokenizer = tokenizer
        self._model, self._watcher, self._model_version = model, Watcher(model), 0
        self._new_engine: Callable[[], Engine] | None = None
        self._finished = _Text([])  # the last text that ended, whose cache the next prompt takes
        self._thread = threading.local()  # its `text` is the one that start() began
        self._lock = threading.RLock()
        self._follow_model()

    def generate(
        self,
        prompt: str | Sequence[int] | Tensor,
        max_new_tokens: int,
        stop: int | Iterable[int] | None = None,
        *,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        seed: int | None = None,
    ) -> Any:
        """What follows ``prompt``: text for text, and a list of tokens for tokens.

        What you leave out comes from ``model.generation_config``, as do ``repetition_penalty`` and ``min_p``.
        A setting there that a decoder can't apply, such as ``num_beams``, is refused.

        Args:
            prompt: Text, or token ids, as a list or as a tensor of one text.
            max_new_tokens: The most to generate.
            stop: A token, or several, in place of the model's ``eos_token_id``. The result ends with the
                first. With ``()``, it has ``max_new_tokens``.
            temperature: 0 takes the likeliest token, and more gives more variety. For a model that doesn't
                sample, it is 0, or 1 if ``top_p`` or ``top_k`` is given.
            top_p: Sample from the likeliest tokens that together have this much of the probability.
            top_k: Sample from this many of the likeliest, or with 0 from all. It applies before ``top_p``.
            seed: Makes sampling repeatable. By default it is drawn from PyTorch's generator.
        """
        sampling = Sampling.requested(self._model, temperature=temperature, top_p=top_p, top_k=top_k)
        # None of the caller's code runs between these tokens, so the model is looked at only once.
        parts = self._parts(prompt, max_new_tokens, stop, Sampler(sampling, seed), lambda: False)
        return "".join(parts) if isinstance(prompt, str) else list(parts)

    def stream(
        self,
        prompt: str | Sequence[int] | Tensor,
        max_new_tokens: int | None = None,
        stop: int | Iterable[int] | None = None,
        *,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        seed: int | None = None,
    ) -> Generator[Any, None, None]:
        """As :meth:`generate`, but it yields each token or piece of text as it comes, and needs no limit."""
        sampling = Sampling.requested(self._model, temperature=temperature, top_p=top_p, top_k=top_k)
        return self._parts(prompt, max_new_tokens, stop, Sampler(sampling, seed), self._may_have_changed)

    def chat(self, message: str, max_new_tokens: int | None = None, **options: Any) -> str:
        """Answer a message, and add both to :attr:`messages`. If it is interrupted, neither is added.

        It takes :meth:`generate`'s ``temperature``, ``top_p``, ``top_k`` and ``seed``.
        """
        answer = "".join(self._answer(message, max_new_tokens, options))
        self.messages += [{"role": "user", "content": message}, {"role": "assistant", "content": answer}]
        return answer

    def stream_chat(
        self, message: str, max_new_tokens: int | None = None, **options: Any
    ) -> Generator[str, None, None]:
        """As :meth:`chat`, but it yields the answer in pieces. :attr:`messages` keeps those yielded."""
        return self._recorded(message, self._answer(message, max_new_tokens, options))

    def _recorded(self, message: str, pieces: Generator[str, None, None]) -> Generator[str, None, None]:
        with closing(pieces):
            answer = {"role": "assistant", "content": next(pieces, "")}
            self.messages += [{"role": "user", "content": message}, answer]
            if answer["content"]:
                yield answer["content"]
            for piece in pieces:
                answer["content"] += piece
                yield piece

    def _answer(self, message: str, count: int | None, options: dict[str, Any]) -> Generator[str, None, None]:
        if not isinstance(message, str):
            raise TypeError(
                f"A message is a str, not {type(message).__name__}. Earlier turns go in decoder.messages."
            )
        tokenizer = self._needed_tokenizer()
        prompt = tokenizing.chat_tokens(tokenizer, [*self.messages, {"role": "user", "content": message}])
        if (room := self.max_length - len(prompt)) < 1:
            raise ValueError(
                f"The conversation has {len(prompt)} tokens, which leaves none of {self.max_length} for an "
                "answer. Shorten the message, or forget earlier turns with decoder.messages.clear()."
            )
        stops = {*stop_tokens(self._model), tokenizer.eos_token_id} - {None}
        tokens = self.stream(prompt, room if count is None else min(count, room), stops, **options)
        return tokenizing.pieces(tokenizer, (token for token in tokens if token not in stops))

    def _needed_tokenizer(self) -> Any:
        if self._tokenizer is None:
            raise TypeError(
                "For text, a decoder needs the model's tokenizer: Decoder(model, tokenizer=tokenizer). "
                "Without one it takes the token ids of one text."
            )
        return self._tokenizer

    def _ids(self, prompt: Any) -> list[int]:
        return _as_ids(
            self._needed_tokenizer().encode(prompt) if isinstance(prompt, str) else prompt, "prompt"
        )

    def _may_have_changed(self) -> bool:
        """A close look at a small model takes a tenth of the kernels' time for a token, so they get a glance.

        That is safe: if just a part of the model is replaced, they end the text on the weights that they had.
        """
        watcher = self._watcher
        return watcher.may_have_changed_at_a_glance() if self.native else watcher.may_have_changed()

    def _parts(
        self, prompt: Any, count: int | None, stop: Any, sample: Sampler, changed: Callable[[], bool]
    ) -> Generator[Any, None, None]:
        """Check a request now, and return an iterator that does the work."""
        tokens = self._ids(prompt)
        count = max(self.max_length - len(tokens), 1) if count is None else operator.index(count)
        if count < 0:
            raise ValueError(f"max_new_tokens must not be negative, but is {count}")
        self._check_length(len(tokens), count)
        _check_tokens(tokens, self._model.get_input_embeddings().weight.shape[0])
        stops = set(stop_tokens(self._model) if stop is None else _as_ids(stop, "stop"))
        made = self._continue(_Text([*tokens]), count, stops, sample, changed)
        return tokenizing.pieces(self._tokenizer, made, tokens) if isinstance(prompt, str) else made

    def _continue(
        self, text: _Text, count: int, stops: set[int], sample: Sampler, changed: Callable[[], bool]
    ) -> Generator[int, None, None]:
        try:
            for made in range(count):
                logits = self._step(text, changed) if made else self._prefill(text)
                text.tokens.append(token := sample(logits.numpy(), text.tokens))
                yield token
                if token in stops:
                    return
        finally:
            if text.engine is not None:
                self._finished = text

    def start(self, prompt: str | Sequence[int] | Tensor) -> Tensor:
        """Begin a text in this thread, and return the float32 logits of its next token, on the CPU."""
        text = _Text(self._ids(prompt))
        self._check_length(len(text.tokens), 0)
        logits = self._prefill(text)
        self._thread.text = text
        return logits

    def step(self, token: int) -> Tensor:
        """Add a token to the text that :meth:`start` began, and return the logits of the next."""
        if (text := getattr(self._thread, "text", None)) is None:
            raise ValueError("call start() with a prompt first, in this thread")
        length = len(text.tokens)
        self._check_length(length, 1)
        try:
            text.tokens.append(operator.index(token))
            return self._step(text, self._watcher.may_have_changed)
        except BaseException:
            del text.tokens[length:]
            raise

    def _prefill(self, text: _Text) -> Tensor:
        """Read a whole text, less what the cache that it takes over has of it."""
        with self._lock:
            self._follow_model()
            _check_tokens(text.tokens, self._vocabulary)
            engine = text.engine = self._take_engine(text)
            text.model_version = self._model_version
            position = _shared_length(text.tokens, engine)
            self.reused = position if position and engine.can_resume(position, len(text.tokens)) else 0
            return _read(engine, text.tokens, self.reused)

    def _step(self, text: _Text, changed: Callable[[], bool]) -> Tensor:
        """Read a text's last token. ``changed`` tells whether the model may have changed since the last."""
        with self._lock:
            if self._new_engine is None or changed():
                self._follow_model()
            engine, position = text.engine, len(text.tokens) - 1
            if engine is None or text.model_version != self._model_version or len(engine.tokens) != position:
                return self._prefill(text)
            _check_tokens(text.tokens[position:], self._vocabulary)
            return _read(engine, text.tokens, position)

    def _take_engine(self, text: _Text) -> Engine:
        """Of the caches that no stream is using, the one that has most of this text. Or a new one."""
        owners = [
            owner
            for owner in (text, self._finished, getattr(self._thread, "text", text))
            if owner.engine is not None and owner.model_version == self._model_version
        ]
        if not owners:
            return self._new_engine()  # type: ignore[misc]
        owner = max(owners, key=lambda each: _shared_length(text.tokens, each.engine))
        engine, owner.engine = owner.engine, None
        return engine  # type: ignore[return-value]

    def _follow_model(self) -> None:
        """If the model has changed, choose again how to run it. All caches are then out of date."""
        # Until this has finished there is no engine to be had, so that an interrupt can't leave an old one.
        new_engine, self._new_engine = self._new_engine, None
        if self._watcher.changed() or new_engine is None:
            self._model_version, self._finished = self._model_version + 1, _Text([])
            self._vocabulary = self._model.get_input_embeddings().weight.shape[0]
            try:
                new_engine, self.native = partial(NativeEngine, NativeModel(self._model)), True
            except UnsupportedModel as reason:
                was_native, new_engine, self.native = self.native, partial(EagerEngine, self._model), False
                if was_native:
                    warn(f"Decoder runs this model in PyTorch, no faster than model.generate(), as {reason}.")
        self._new_engine = new_engine

    def _check_length(self, present: int, new: int) -> None:
        if not present:
            raise ValueError("the prompt must have at least one token")
        if present + new <= self.max_length:
            return
        if self._context and present + new > self._context:
            raise ValueError(
                f"{present} + {new} tokens don't fit the model's context of {self._context} "
                "(config.max_position_embeddings). Shorten the text, or ask for fewer tokens."
            )
        raise ValueError(f"{present} + {new} tokens don't fit max_length={self.max_length}; raise it")


def _check_tokens(tokens: list[int], vocabulary: int) -> None:
    if unknown := [token for token in tokens if not 0 <= token < vocabulary]:
        raise IndexError(
            f"Token {unknown[0]} is not among the model's {vocabulary}. Use the model's tokenizer."
        )


def _shared_length(tokens: list[int], engine: Any) -> int:
    # At least two are read, by the kernel that reads prompts. So a repeated prompt gives the same logits.
    return sum(itertools.takewhile(bool, map(operator.eq, tokens[:-2], engine.tokens)))


def _read(engine: Engine, tokens: list[int], position: int) -> Tensor:
    cached, engine.tokens = engine.tokens, []  # after an error or an interrupt, nothing counts as cached
    logits = engine.read(tokens, position)
    cached[position:] = tokens[position:]
    engine.tokens = cached
    return logits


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
