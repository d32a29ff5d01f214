"""Guessing a text's next tokens, so that the model can check several in one pass over its weights.

The model still chooses every token, from the logits that it would have had anyway. A guess only decides
whether those are ready. So guessing can't change a text, even a sampled one: a wrong guess just costs time.
"""

import itertools
import math
import sys

from torchstow.llm.runner import Runner, Text, shared_length

_MOST = 7  # tokens in a guess. A longer pass is hardly cheaper for each token.
#: The chance to count that makes a token worth its place in a pass. The first one costs least.
_WORTHWHILE = (0.3, *[0.5] * (_MOST - 1))
#: The odds that a text goes on as it did before, by how many of its last tokens match that earlier place.
_ODDS = {1: 0.18, 2: 0.5, 3: 0.8, 4: 1.2, 6: 2.3, 8: 4, 12: 7, 16: 13, 24: 24}
_LEARNING_RATE = 0.3
_SKIP = 16  # tokens that an edit may leave out, for a copy to be taken up again where it was


class Guesser:
    """Guesses for one text: from what it has said already, or else with a draft model, if there is one."""

    def __init__(self, draft: Runner | None) -> None:
        self._draft, self._drafted = draft, Text([])
        self._letters = ""  # a character for each token, as Python searches a string quickly
        self._trust = 0.0  # the logarithm of how much better this text's odds have been than the usual ones
        self._foreseen: list[tuple[int, int]] = []  # for each token of the last lookup: its place and match
        self._copied = 0  # the place in the text up to which it has last been copying

    def __call__(self, tokens: list[int], most: int) -> list[int]:
        """At most ``most`` tokens that are likely to come next. ``tokens`` only ever grows."""
        new, most = tokens[len(self._letters) :], min(most, _MOST)
        self._learn(tokens, new)
        self._letters += "".join(chr(token % sys.maxunicode) for token in new)
        self._foreseen = self._look_up()
        guessed, chance = [], 1.0
        for (place, match), least in zip(self._foreseen[:most], _WORTHWHILE, strict=False):
            if (chance := chance * self._chance(match)) < least:
                break
            guessed.append(tokens[place])
        return guessed or self._ask_the_draft(tokens, most)

    def finish(self) -> None:
        if self._draft:
            self._draft.finish(self._drafted)

    def _chance(self, match: int) -> float:
        odds = max(odds for length, odds in _ODDS.items() if length <= match) * math.exp(self._trust)
        return odds / (1 + odds)

    def _learn(self, tokens: list[int], new: list[int]) -> None:
        """See how the last lookup fared. That is known even if it seemed too unlikely to try."""
        for (place, match), token in zip(self._foreseen, new, strict=False):
            self._trust += _LEARNING_RATE * ((token == tokens[place]) - self._chance(match))
            if token != tokens[place]:
                return
            if match > 2:
                self._copied = place + 1

    def _look_up(self) -> list[tuple[int, int]]:
        """The places after the longest earlier match of the text's end: near the last copy, or the latest."""
        letters, match, start = self._letters, 0, len(self._letters)
        near_end = min(self._copied + _SKIP, len(letters) - 1)
        for length in _ODDS:
            found = letters.find(letters[-length:], max(self._copied - length, 0), near_end)
            if found < 0 and (found := letters.rfind(letters[-length:], 0, -1)) < 0:
                break
            match, start = length, found + length
        places = itertools.cycle(range(start, len(letters))[:_MOST])  # a short repeat may go on repeating
        return list(zip(places, range(match, match + _MOST), strict=False))

    def _ask_the_draft(self, tokens: list[int], most: int) -> list[int]:
        """The draft's likeliest tokens, for as long as it is sure enough of them all."""
        draft, text = self._draft, self._drafted
        if draft is None or not draft.native or max(tokens) >= draft.vocabulary:
            return []
        new = len(tokens) - shared_length(tokens[:-1], text.tokens[:-1])
        text.tokens, chance = [*tokens], 1.0
        while len(text.tokens) < len(tokens) + most:
            likeliest = draft.step(text, draft.may_have_changed, new=new).softmax(-1).max(-1)
            if not (chance := chance * float(likeliest.values)) >= _WORTHWHILE[-1]:
                break
            text.tokens.append(int(likeliest.indices))
            new = 1
        return text.tokens[len(tokens) :]
