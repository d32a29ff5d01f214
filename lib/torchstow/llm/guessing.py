"""Guessing a text's next tokens, so that the model can check several in one pass over its weights.

The model still chooses every token, from the logits that it would have had anyway. A guess only decides
whether those are ready. So guessing can't change a text, even a sampled one: a wrong guess just costs time.
"""

import itertools
import sys

from torchstow.llm.runner import Runner, Text, shared_length

_MOST = 11  # tokens in a guess. A longer pass is no cheaper for each token.
#: A further token in a pass costs about a third of a step. It is added if it has this chance to count.
_WORTHWHILE = 0.4
#: The chance that a text goes on as it did before, by how many of its last tokens match that earlier place.
_CHANCES = {2: 0.35, 3: 0.45, 4: 0.55, 6: 0.7, 8: 0.8, 12: 0.88, 16: 0.93, 24: 0.96}
_WEIGHT = 8  # those chances count for this many of a text's own outcomes


class Guesser:
    """Guesses for one text: from what it has said already, or else with a draft model, if there is one."""

    def __init__(self, draft: Runner | None) -> None:
        self._draft, self._drafted = draft, Text([])
        self._letters = ""  # a character for each token, as Python searches a string quickly
        self._hits = {length: _WEIGHT * chance for length, chance in _CHANCES.items()}
        self._tries = dict.fromkeys(_CHANCES, _WEIGHT)
        self._foreseen: list[tuple[int, int]] = []  # each token of the last lookup, after its match's length

    def __call__(self, tokens: list[int], most: int) -> list[int]:
        """At most ``most`` tokens that are likely to come next. ``tokens`` only ever grows."""
        new, most = tokens[len(self._letters) :], min(most, _MOST)
        self._learn(new)
        self._letters += "".join(chr(token % sys.maxunicode) for token in new)
        self._foreseen = self._look_up(tokens)
        guessed, chance = [], 1.0
        for length, token in self._foreseen[:most]:
            if (chance := chance * self._hits[length] / self._tries[length]) < _WORTHWHILE:
                break
            guessed.append(token)
        return guessed or self._ask_the_draft(tokens, most)

    def finish(self) -> None:
        if self._draft:
            self._draft.finish(self._drafted)

    def _learn(self, new: list[int]) -> None:
        """Count how the last lookup fared. That is known even if it seemed too unlikely to try."""
        for (length, foreseen), token in zip(self._foreseen, new, strict=False):
            self._tries[length] += 1
            if token != foreseen:
                return
            self._hits[length] += 1

    def _look_up(self, tokens: list[int]) -> list[tuple[int, int]]:
        """What followed the longest earlier match of the text's end, and of those the latest."""
        letters, matched, start = self._letters, 0, len(tokens)
        for length in _CHANCES:
            if (found := letters.rfind(letters[-length:], 0, -1)) < 0:
                break
            matched, start = length, found + length
        following = itertools.islice(itertools.cycle(tokens[start : start + _MOST]), _MOST)
        return [
            (max(known for known in _CHANCES if known <= length), token)
            for length, token in enumerate(following, matched)
        ]

    def _ask_the_draft(self, tokens: list[int], most: int) -> list[int]:
        """The draft's likeliest tokens, for as long as it is sure enough of them all."""
        draft, text = self._draft, self._drafted
        if draft is None or not draft.native or max(tokens) >= draft.vocabulary:
            return []
        new = len(tokens) - shared_length(tokens[:-1], text.tokens[:-1])
        text.tokens, chance = [*tokens], 1.0
        while len(text.tokens) < len(tokens) + most:
            likeliest = draft.step(text, draft.may_have_changed, new=new).softmax(-1).max(-1)
            if not (chance := chance * float(likeliest.values)) >= _WORTHWHILE:
                break
            text.tokens.append(int(likeliest.indices))
            new = 1
        return text.tokens[len(tokens) :]
