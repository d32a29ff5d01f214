"""Giving each text its next logits: on the right engine, from the best cache, and with today's weights."""

import itertools
import operator
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from torchstow._torch.watcher import Watcher
from torchstow.errors import warn
from torchstow.llm.architectures.registry import UnsupportedModel
from torchstow.llm.eager_engine import EagerEngine
from torchstow.llm.native_engine import NativeEngine, NativeModel, Reading
from torchstow.quant.backends import native

#: What runs the model on one text, and holds that text's cache. A runner keeps its list of ``tokens``.
Engine = NativeEngine | EagerEngine

_SHORT = 16  # a prompt of more tokens gains nothing by sharing its pass


@dataclass
class Text:
    """A text in progress. If it loses its engine, or the model changes, it is read again."""

    tokens: list[int]
    engine: Engine | None = None
    model_version: int = 0
    #: Tokens that were guessed to come next, and have been read. Each has a function for the logits after it.
    ahead: deque[tuple[int, Callable[[], Tensor]]] = field(default_factory=deque)


class Runner:
    """Runs one model for any number of texts. Logits are float32, and on the CPU."""

    def __init__(self, model: Any) -> None:
        self.native, self.reused = True, 0
        self.watcher, self._model, self._model_version = Watcher(model), model, 0
        self._new_engine: Callable[[], Engine] | None = None
        self._finished = Text([])  # the last text that ended, whose cache the next prompt takes
        self._lock = threading.RLock()
        #: Its ``text``, if it has one, is a text whose cache this thread's next prompt may take too.
        self.thread = threading.local()
        self._follow_model()

    def may_have_changed(self) -> bool:
        """A close look at a small model takes a tenth of the kernels' time for a token, so they get a glance.

        That is safe: if just a part of the model is replaced, they end the text on the weights that they had.
        """
        watcher = self.watcher
        return watcher.may_have_changed_at_a_glance() if self.native else watcher.may_have_changed()

    def prefill(self, text: Text) -> Tensor:
        """Read a whole text, less what the cache that it takes over has of it."""
        with self._lock:
            self._follow_model()
            return _read(self._begin(text), text.tokens, self.reused)

    def step(
        self, text: Text, changed: Callable[[], bool], guess: Callable[[], list[int]] = list, new: int = 1
    ) -> Tensor:
        """Read a text's ``new`` last tokens, unless a guess has read them.

        ``changed`` tells whether the model may have changed since the last step. The tokens that ``guess``
        returns are read in the same pass, so that their own steps cost nothing if they do come next.
        """
        with self._lock:
            if self._new_engine is None or changed():
                self._follow_model()
            engine, position = text.engine, len(text.tokens) - new
            if engine is None or text.model_version != self._model_version or len(engine.tokens) < position:
                return self.prefill(text)
            check_tokens(text.tokens[position:], self.vocabulary)
            if isinstance(engine, EagerEngine):  # whose cache can't forget a token
                is_next = len(engine.tokens) == position
                return _read(engine, text.tokens, position) if is_next else self.prefill(text)
            if text.ahead and text.ahead[0][0] == text.tokens[-1]:
                return text.ahead.popleft()[1]()
            text.ahead.clear()
            guessed = list(itertools.takewhile(lambda token: token < self.vocabulary, guess()))
            reading = Reading(engine, text.tokens[position:] + guessed, position, outputs=1 + len(guessed))
            logits, *later = (partial(engine.model.logits, row) for row in _read_together([reading]))
            text.ahead.extend(zip(guessed, later, strict=True))
            return logits()

    def step_together(self, texts: Sequence[Text], look: bool) -> Iterable[Tensor]:
        """Read each text's last token, or all of a new text. The kernels do that in one pass.

        With ``look``, it first sees whether the model has changed.
        """
        with self._lock:
            if look or self._new_engine is None:
                self._follow_model()
            if not self.native:
                return [self.step(text, lambda: False) for text in texts]
            readings = []
            for text in texts:
                engine: Any = text.engine
                position = len(text.tokens) - 1
                if engine is None or text.model_version != self._model_version:
                    engine = self._begin(text)
                    if position - self.reused > _SHORT:
                        _read(engine, text.tokens[:-1], self.reused)
                    else:
                        position = self.reused
                check_tokens(new := text.tokens[position:], self.vocabulary)
                readings.append(Reading(engine, new, position, outputs=1))
            return engine.model.logits(_read_together(readings))

    def finish(self, text: Text) -> None:
        """Offer a text's cache to the next prompt."""
        if text.engine is not None:
            self._finished, text.engine = Text([], text.engine, text.model_version), None

    def _begin(self, text: Text) -> Engine:
        """Give a text an engine. ``reused`` tells how much of the text that has in its cache."""
        check_tokens(text.tokens, self.vocabulary)
        engine = text.engine = self._take_engine(text)
        text.model_version = self._model_version
        text.ahead.clear()
        position = shared_length(text.tokens[:-1], engine.tokens)
        self.reused = position if position and engine.can_resume(position, len(text.tokens)) else 0
        return engine

    def _take_engine(self, text: Text) -> Engine:
        """Of the caches that no stream is using, the one that has most of this text. Or a new one."""
        free = [
            (owner, owner.engine)
            for owner in (text, self._finished, getattr(self.thread, "text", text))
            if owner.engine is not None and owner.model_version == self._model_version
        ]
        if not free:
            return self._new_engine()  # type: ignore[misc]
        owner, engine = max(free, key=lambda pair: shared_length(text.tokens, pair[1].tokens))
        owner.engine = None
        return engine

    def _follow_model(self) -> None:
        """If the model has changed, choose again how to run it. All caches are then out of date."""
        # Until this has finished there is no engine to be had, so that an interrupt can't leave an old one.
        new_engine, self._new_engine = self._new_engine, None
        if self.watcher.changed() or new_engine is None:
            self._model_version, self._finished = self._model_version + 1, Text([])
            self.vocabulary: int = self._model.get_input_embeddings().weight.shape[0]
            try:
                new_engine, self.native = partial(NativeEngine, NativeModel(self._model)), True
            except UnsupportedModel as reason:
                was_native, new_engine, self.native = self.native, partial(EagerEngine, self._model), False
                # Without the kernels, the first quantized layer says how to get them, and once is enough.
                if was_native and not isinstance(native.load(), OSError):
                    warn(f"Decoder runs this model in PyTorch, no faster than model.generate(), as {reason}.")
        self._new_engine = new_engine


def check_tokens(tokens: list[int], vocabulary: int) -> None:
    if unknown := [token for token in tokens if not 0 <= token < vocabulary]:
        raise IndexError(
            f"Token {unknown[0]} is not among the model's {vocabulary}. Use the model's tokenizer."
        )


def shared_length(first: list[int], second: list[int]) -> int:
    """How many tokens two texts begin with in common."""
    return sum(itertools.takewhile(bool, map(operator.eq, first, second)))


def _read(engine: Engine, tokens: list[int], position: int) -> Tensor:
    cached, engine.tokens = engine.tokens, []  # after an error or an interrupt, nothing counts as cached
    logits = engine.read(tokens, position)
    cached[position:] = tokens[position:]
    engine.tokens = cached
    return logits


def _read_together(readings: list[Reading]) -> Any:
    for reading in readings:
        del reading.engine.tokens[reading.position :]  # the kernels leave what lies before that as it is
    rows = readings[0].engine.model.run(readings)
    for reading in readings:
        reading.engine.tokens += reading.tokens
    return rows
