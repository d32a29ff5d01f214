"""``torchstow chat``: a conversation in the terminal. Only the answers go to standard output."""

import os
import re
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from importlib import import_module
from typing import Any

from torchstow.checkpoint.reader import Reader, open_checkpoint
from torchstow.convert import whole_model
from torchstow.errors import UnsupportedError
from torchstow.formats import gguf
from torchstow.importers.gguf_folder import folder_of
from torchstow.importers.weights import origin
from torchstow.index.nodes import Stored
from torchstow.llm.decoder import Decoder
from torchstow.quant.config import IntxConfig
from torchstow.text import inert

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_CONTROLS = re.compile(r"[\0-\x08\x0b-\x1f\x7f-\x9f]+")  # what a terminal would act on
_NEW = "/new"
#: For a model that states no way to sample. Always taking the likeliest token can repeat a sentence for ever.
_SAMPLING = {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "top_k": 40}


def _source(name: str) -> str:
    """``owner/name`` is on the Hub, unless there is a folder called ``owner`` here."""
    is_local = os.path.exists(name.split("/")[0]) or name.lower().endswith(gguf.SUFFIX)
    return f"hf://{name}" if _HUB_NAME.fullmatch(name) and not is_local else name


def _comes_as_floats(reader: Reader) -> bool:
    """Whether the file's quantized weights have no kernel of ours, as those of Q4_K or NF4 don't."""
    nodes = reader.index.tree.values() if reader.index.imported else ()
    return any(type(node) is Stored and (block := origin(node)) and block.layout for node in nodes)


def _open(name: str, bits: int | None) -> Decoder:
    with ExitStack() as stack:
        reader = stack.enter_context(open_checkpoint(source := _source(name)))
        reader.begin()
        files = whole_model(stack, folder_of(stack, reader.index, source), reader)
        if not (tokenizer := files.tokenizer()).chat_template:
            raise UnsupportedError(
                f"{source} has no chat template, so it can only continue a text. Look for a version of the "
                "model with Instruct or Chat in its name."
            )
        bits = 8 if bits is None and _comes_as_floats(reader) else bits
        model = files.model(files.blank, quantize=None if bits is None else IntxConfig(bits))
    if not model.generation_config.do_sample:
        model.generation_config.update(**_SAMPLING)
    return Decoder(model, tokenizer=tokenizer)


def _messages(interactive: bool) -> Iterator[str]:
    if interactive:
        with suppress(ImportError):  # with it, input() has editing and a history. Windows has its own.
            import_module("readline")
        print(
            f"Ctrl-C stops an answer, or at the prompt ends the chat. {_NEW} starts afresh.", file=sys.stderr
        )
    while True:
        try:
            line = input("> " * interactive)
        except (EOFError, KeyboardInterrupt) as end:
            if isinstance(end, KeyboardInterrupt) and not interactive:
                raise
            return
        if line := line.encode(errors="replace").decode().strip("\ufeff").strip():
            yield line


def _answer(decoder: Decoder, message: str, args: Namespace) -> None:
    options = {"temperature": args.temperature, "seed": args.seed}
    with closing(decoder.stream_chat(message, args.max_new_tokens, **options)) as pieces:
        try:
            for piece in pieces:
                if not args.json:
                    print(_CONTROLS.sub(lambda found: inert(found[0]), piece), end="", flush=True)
        finally:
            if not args.json:
                print(flush=True)


def chat(args: Namespace) -> list[dict[str, Any]]:
    """Answer each line of standard input, and return the conversation."""
    decoder, interactive = _open(args.model, args.bits), sys.stdin.isatty()
    opening = [{"role": "system", "content": args.system}] if args.system else []
    decoder.messages[:] = opening
    for message in _messages(interactive):
        if message == _NEW:
            decoder.messages[:] = opening
            continue
        try:
            _answer(decoder, message, args)
        except (KeyboardInterrupt, ValueError) as error:
            if not interactive:
                raise
            if isinstance(error, ValueError):  # such as that the conversation is too long
                print(f"{inert(str(error))} Here, {_NEW} forgets them.", file=sys.stderr)
    return decoder.messages
