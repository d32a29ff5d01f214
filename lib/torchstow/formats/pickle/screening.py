"""Look over a pickle's opcodes before the C unpickler runs them.

A closed table of names stops a file from running code. It doesn't stop five bytes from making the
unpickler allocate 64 GiB for its memo, nor a tuple nested a million deep, or doubled a hundred times,
from crashing or hanging the interpreter when it is hashed as a key. Those are refused here.
"""

import functools
import io
import pickletools
import re
import struct
from typing import Any

from torchstow.errors import UnsupportedError, damaged
from torchstow.views.trees import MAX_DEPTH, too_deep

_OPCODES = {ord(op.code): op for op in pickletools.opcodes}
_TUPLES = {"TUPLE", "TUPLE1", "TUPLE2", "TUPLE3"}
_PUTS = {"PUT", "BINPUT", "LONG_BINPUT"}
_GETS = {"GET", "BINGET", "LONG_BINGET"}
_IN_PLACE = {"APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS", "BUILD", "READONLY_BUFFER"}
_MAX_TUPLE_ENTRIES = 10_000_000
_LENGTH = struct.Struct("<I").unpack_from


class IncompleteError(Exception):
    """The bytes end before the pickle does."""


@functools.cache
def _harmless(memo_bytes: int) -> re.Pattern[bytes]:
    """Matches a run of opcodes that need no second look, which is nearly all of a state dict."""
    put = rb"(?:q.|r.{%d}[\0-\x07]\0{%d}|\x94)" % (memo_bytes, 3 - memo_bytes)
    number = rb"(?:K.|M..|J....|G.{8}|[N\x88\x89])"
    short_text = b"|".join(rb"\x%02x\0\0\0.{%d}" % (n, n) for n in range(1, 8))
    choices = [
        put,
        rb"h.|j....",
        rb"%b(?:\x85|%b(?:\x86|%b\x87))?" % (number, number, number),  # a flat tuple, or a number
        rb"\((?:%b{1,64}t)?" % number,
        rb"[t\x85-\x87]%b?[RQ\x81]" % put,  # arguments, which the callee checks with check_arguments
        rb"[)RQ}\]abesu]",
        rb"X(?:%b)" % short_text,
    ]
    return re.compile(rb"(?:%b){0,4096}" % b"|".join(choices), re.DOTALL)


def screen(data: bytes, start: int = 0) -> tuple[bytes, int]:
    """Return the pickle at ``start``, fit for the unpickler, and where it ends."""
    skip = _harmless(2 if len(data) < 1 << 22 else 3).match
    stream, at, size = io.BytesIO(data), start, len(data)
    pieces, nested = [], False
    while True:
        run = skip(data, at)
        at = run.end() if run else at
        if at >= size:
            raise IncompleteError
        if data[at] == 0x58 and at + 5 <= size:  # BINUNICODE: each tensor's key
            at += 5 + _LENGTH(data, at + 1)[0]
            continue
        op = _OPCODES.get(data[at])
        if op is None:
            raise damaged(f"byte {at:,} of its pickle is no opcode")
        stream.seek(at + 1)
        argument = _argument(op, stream, size)
        if op.name in _PUTS and argument > max(size, 1 << 19):
            raise damaged("its pickle numbers more objects than it holds")
        if op.name.startswith("EXT"):  # these reach registered classes without asking find_class
            raise UnsupportedError("Its pickle uses copyreg extension codes. Save it again without them.")
        if op.name == "FRAME":
            # At the end of a frame the unpickler may skip bytes, and so run what was not seen here.
            pieces.append(data[start:at])
            start = stream.tell()
        nested = nested or op.name in _TUPLES
        at = stream.tell()
        if op.name == "STOP":
            break
    body = b"".join([*pieces, data[start:at]])
    if nested:
        _measure_tuples(body)
    return b"\x95" + struct.pack("<Q", len(body)) + body, at  # one frame is also one read


def _argument(op: pickletools.OpcodeInfo, stream: io.BytesIO, size: int) -> Any:
    try:
        return op.arg.reader(stream) if op.arg else None
    except (ValueError, OverflowError) as error:
        if stream.tell() >= size:
            raise IncompleteError from None
        raise damaged(f"its pickle has a malformed {op.name}") from error


def _too_large() -> UnsupportedError:
    return UnsupportedError(
        f"A tuple unfolds past the limit of {_MAX_TUPLE_ENTRIES:,} entries. Store such data as a tensor."
    )


def _measure_tuples(body: bytes) -> None:
    """Follow the unpickler's stack, keeping only each value's (entries, depth) as a tuple."""
    other = (1, 0)
    stack: list[tuple[int, int]] = []
    marks: list[int] = []
    memo: dict[Any, tuple[int, int]] = {}
    for op, argument, _ in pickletools.genops(body):
        name = op.name
        if name in _PUTS or name == "MEMOIZE":
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name in _GETS:
            stack.append(memo[argument])
        elif name == "MARK":
            marks.append(len(stack))
        elif name == "DUP":
            stack.append(stack[-1])
        elif name == "POP" and marks and marks[-1] == len(stack):
            marks.pop()
        elif not op.stack_before:
            stack.extend([other] * len(op.stack_after))
        else:
            if pickletools.markobject in op.stack_before:
                low = marks.pop()
            else:
                low = len(stack) - len(op.stack_before) + (name in _IN_PLACE)
            taken = stack[low:]
            del stack[low:]
            if name in _TUPLES:
                entries, depth = 1 + sum(n for n, _ in taken), 1 + max((d for _, d in taken), default=0)
                if depth > MAX_DEPTH:
                    raise too_deep()
                if entries > _MAX_TUPLE_ENTRIES:
                    raise _too_large()
                stack.append((entries, depth))
            elif name not in _IN_PLACE:
                stack.extend([other] * len(op.stack_after))


def check_arguments(args: tuple[Any, ...]) -> None:
    """Hold a call's arguments to the limits on tuples: the file can fetch them back from the memo."""
    level, entries = [args], 0
    for _ in range(MAX_DEPTH):
        level = [item for outer in level for item in outer if type(item) is tuple]
        if not level:
            return
        entries += sum(map(len, level))
        if entries > _MAX_TUPLE_ENTRIES // 10:
            raise _too_large()
    raise too_deep()
