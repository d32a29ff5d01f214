"""From text or a conversation to tokens, and back, with a tokenizer of transformers."""

import re
import uuid
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any

_UNFINISHED = "\ufffd"  # what a tokenizer shows for the first bytes of a character
_CONTEXT = 4  # tokens that are enough to tell how the next one is spaced


def chat_tokens(tokenizer: Any, messages: Sequence[Mapping[str, Any]]) -> list[int]:
    """A conversation in the model's chat template, up to where the next answer begins.

    A user who types a special token, such as the one that ends a turn, means its letters.
    """
    if not tokenizer.chat_template:
        raise ValueError(
            "This tokenizer has no chat template, as its model was not tuned to chat. Use the model's "
            "Instruct version, or have it continue a text with generate()."
        )
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    pattern, mark = "|".join(map(re.escape, filter(None, special))), uuid.uuid4().hex

    def marked(message: Mapping[str, Any]) -> Mapping[str, Any]:
        if not (pattern and message["role"] == "user" and isinstance(message["content"], str)):
            return message
        return {**message, "content": re.sub(pattern, rf"{mark}\g<0>{mark}", message["content"])}

    text = tokenizer.apply_chat_template([*map(marked, messages)], tokenize=False, add_generation_prompt=True)
    tokens: list[int] = []
    for index, part in enumerate(text.split(mark)):  # every second part is a special token that was typed
        tokens += tokenizer.encode(part, add_special_tokens=False, split_special_tokens=index % 2 == 1)
    return tokens


def pieces(tokenizer: Any, tokens: Iterable[int], before: Sequence[int] = ()) -> Generator[str, None, None]:
    """The text of tokens that follow ``before``, as it comes. No piece ends within a character."""

    def decode(some: Sequence[int]) -> str:
        return tokenizer.decode(some, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    shown, waiting = list(before[-_CONTEXT:]), list[int]()
    for token in tokens:
        waiting.append(token)
        piece = decode(shown + waiting)[len(decode(shown)) :]
        if piece and not piece.endswith(_UNFINISHED):
            shown, waiting = waiting, []
            yield piece
    if piece := decode(shown + waiting)[len(decode(shown)) :]:
        yield piece
