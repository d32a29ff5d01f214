"""``Decoder``: continue a text, several at once, or a conversation."""

import operator
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from typing import Any

from torch import Tensor, nn

from torchstow.llm import tokenizing
from torchstow.llm.guessing import Guesser
from torchstow.llm.runner import Runner, Text, check_tokens
from torchstow.llm.sampling import Sampler, Sampling, stop_tokens

_DEFAULT_LENGTH = 2048  # for a model that states no context, such as Mamba
_BATCH = 16  # texts that are written at once. More would take memory for their caches, and be no faster.

Prompt = str | Sequence[int] | Tensor


class Decoder:
    """Fast text generation, with the results of the model's own ``forward`` and ``generation_config``.

    A quantized Llama, Mistral, Qwen2, Qwen3, SmolLM3, Gemma 3 or Phi-3 on the CPU runs wholly in Torchstow's
    kernels. Nothing is compiled, no weight is copied, and the cache is float16. Any other causal language
    model of transformers runs through its own ``forward``, with a warning that says why. So does one that has
    forward hooks, or is on a GPU.

    The cache carries over: a prompt that begins as the last text did, as the next turn of a chat does, is
    read only from where they part. If the model has changed since, it is read anew. Threads may share a
    decoder: each text in progress has a cache of its own.

    Args:
        model: The language model. It is left as it was.
        max_length: The most tokens in a text, prompt included. The model's own context is the default, and
            is never passed. The cache takes memory only as it fills.
        tokenizer: The model's tokenizer. With it, a decoder takes and gives text, and can :meth:`chat`.
        guess: Whether the kernels check several guessed tokens in one pass, which is faster where a text
            repeats itself or its prompt, and never changes it. A much smaller quantized model with the same
            tokenizer, a *draft*, guesses for new text too.

    Attributes:
        messages: The conversation, as dicts with a ``role`` and a ``content``. You may change it: begin it
            with a ``system`` message, or clear it to start again.

    >>> import transformers
    >>> sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    >>> model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=100, **sizes))
    >>> report = stow.quantize_(model, stow.IntxConfig(bits=4))
    >>> len(stow.Decoder(model).generate([5, 17, 3], max_new_tokens=8, stop=(), temperature=0.8, seed=0))
    8
    """

    def __init__(
        self,
        model: Any,
        max_length: int | None = None,
        *,
        tokenizer: Any = None,
        guess: bool | nn.Module = True,
    ) -> None:
        _check_causal(model, "Decoder takes")
        if max_length is not None and operator.index(max_length) < 4:
            raise ValueError(f"max_length must be at least 4, not {max_length}")
        self._context = max(getattr(model.config.get_text_config(), "max_position_embeddings", 0) or 0, 0)
        self.max_length: int = min(filter(None, (max_length, self._context)), default=_DEFAULT_LENGTH)
        self.messages: list[dict[str, Any]] = []
        self._model, self._tokenizer, self._runner = model, tokenizer, Runner(model)
        self._guesses = guess is not False
        self._draft = None if isinstance(guess, bool) else _draft_runner(guess, self._runner)

    @property
    def native(self) -> bool:
        """Whether the kernels run the model."""
        return self._runner.native

    @property
    def reused(self) -> int:
        """How many tokens of the last prompt were already in the cache."""
        return self._runner.reused

    def generate(
        self,
        prompt: Prompt,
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
        prompt: Prompt,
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
        return self._parts(
            prompt, max_new_tokens, stop, Sampler(sampling, seed), self._runner.may_have_changed
        )

    def generate_batch(
        self,
        prompts: Iterable[Prompt],
        max_new_tokens: int,
        stop: int | Iterable[int] | None = None,
        *,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        seed: int | None = None,
    ) -> list[Any]:
        """What :meth:`generate` gives for each prompt, with ``seed + i`` as the seed of the i-th.

        The kernels read each weight once for up to 16 texts, and start the next prompt when one ends. The
        prompts may differ in length, and must not be padded.
        """
        if isinstance(prompts, str):
            raise TypeError("generate_batch takes a list of prompts. For one, use generate().")
        sampling = Sampling.requested(self._model, temperature=temperature, top_p=top_p, top_k=top_k)
        prompts, stops = list(prompts), self._stops(stop)
        count = operator.index(max_new_tokens)
        starts = [self._checked(prompt, count)[0] for prompt in prompts]
        texts = [Text([*tokens]) for tokens in starts]
        samplers = [Sampler(sampling, None if seed is None else seed + i) for i in range(len(texts))]

        # The indices of the texts that are not finished. The first few of them are being written.
        unfinished, is_first = list(range(len(texts) if count else 0)), True
        while running := unfinished[: _BATCH if self.native else 1]:
            all_logits = self._runner.step_together([texts[i] for i in running], look=is_first)
            is_first = False
            for i, logits in zip(running, all_logits, strict=True):
                text = texts[i]
                text.tokens.append(token := samplers[i](logits.numpy(), text.tokens))
                if token in stops or len(text.tokens) == len(starts[i]) + count:
                    self._runner.finish(text)
                    unfinished.remove(i)
        made = (text.tokens[len(start) :] for text, start in zip(texts, starts, strict=True))
        return [
            "".join(tokenizing.pieces(self._tokenizer, tokens, start)) if isinstance(prompt, str) else tokens
            for prompt, start, tokens in zip(prompts, starts, made, strict=True)
        ]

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

    def _checked(self, prompt: Any, count: int | None) -> tuple[list[int], int]:
        """A prompt's tokens, and how many may follow them."""
        tokens = self._ids(prompt)
        count = max(self.max_length - len(tokens), 1) if count is None else operator.index(count)
        if count < 0:
            raise ValueError(f"max_new_tokens must not be negative, but is {count}")
        self._check_length(len(tokens), count)
        check_tokens(tokens, self._model.get_input_embeddings().weight.shape[0])
        return tokens, count

    def _stops(self, stop: Any) -> set[int]:
        return set(stop_tokens(self._model) if stop is None else _as_ids(stop, "stop"))

    def _parts(
        self, prompt: Any, count: int | None, stop: Any, sample: Sampler, changed: Callable[[], bool]
    ) -> Generator[Any, None, None]:
        """Check a request now, and return an iterator that does the work."""
        tokens, count = self._checked(prompt, count)
        made = self._continue(Text([*tokens]), count, self._stops(stop), sample, changed)
        return tokenizing.pieces(self._tokenizer, made, tokens) if isinstance(prompt, str) else made

    def _continue(
        self, text: Text, count: int, stops: set[int], sample: Sampler, changed: Callable[[], bool]
    ) -> Generator[int, None, None]:
        guesser, end = Guesser(self._draft), len(text.tokens) + count

        def guess() -> list[int]:  # the logits after the text's last token would be of no use
            return guesser(text.tokens, most=end - len(text.tokens) - 1) if self._guesses else []

        try:
            for made in range(count):
                logits = self._runner.step(text, changed, guess) if made else self._runner.prefill(text)
                text.tokens.append(token := sample(logits.numpy(), text.tokens))
                yield token
                if token in stops:
                    return
        finally:
            self._runner.finish(text)
            guesser.finish()

    def start(self, prompt: Prompt) -> Tensor:
        """Begin a text in this thread, and return the float32 logits of its next token, on the CPU."""
        text = Text(self._ids(prompt))
        self._check_length(len(text.tokens), 0)
        logits = self._runner.prefill(text)
        self._runner.thread.text = text
        return logits

    def step(self, token: int) -> Tensor:
        """Add a token to the text that :meth:`start` began, and return the logits of the next."""
        if (text := getattr(self._runner.thread, "text", None)) is None:
            raise ValueError("call start() with a prompt first, in this thread")
        length = len(text.tokens)
        self._check_length(length, 1)
        try:
            text.tokens.append(operator.index(token))
            return self._runner.step(text, self._runner.watcher.may_have_changed)
        except BaseException:
            del text.tokens[length:]
            raise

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


def _check_causal(model: Any, who_needs: str) -> None:
    causal = isinstance(model, nn.Module) and getattr(model, "can_generate", lambda: False)()
    if not causal or model.config.is_encoder_decoder:
        raise ValueError(
            f"{who_needs} a causal language model of transformers, as AutoModelForCausalLM makes, and "
            f"{type(model).__name__} is none. For an encoder-decoder, use model.generate()."
        )


def _draft_runner(model: Any, main: Runner) -> Runner | None:
    _check_causal(model, "guess is True, False or")
    if not main.native:  # which its warning has said
        return None
    draft = Runner(model)
    if not draft.native:
        raise ValueError(
            "A draft model saves time only if the kernels run it. Quantize it, or leave guess out."
        )
    if abs(draft.vocabulary - main.vocabulary) > main.vocabulary // 100:  # tables are padded differently
        raise ValueError(
            f"The draft model has {draft.vocabulary} tokens, and the model {main.vocabulary}. Take a smaller "
            "model of the same family, which has the same tokenizer."
        )
    return draft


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
