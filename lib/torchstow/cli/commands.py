"""``torchstow inspect | verify | convert | diff | chat``.

All that is printed is masked, as any of it may quote a URL that has a password or a token.
"""

import dataclasses
import errno
import glob
import io
import json
import os
import signal
import sys
import threading
import traceback
import warnings
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import torchstow as stow
from torchstow.cli.arguments import parser
from torchstow.cli.chat import chat
from torchstow.errors import CheckpointError, DamagedFileError, TorchstowWarning
from torchstow.quant.config import IntxConfig, Recipe
from torchstow.text import human, inert, masked


class Exit(IntEnum):
    OK = 0
    DIFFERENT = 1
    USAGE = 2
    DAMAGED = 3
    UNVERIFIABLE = 4
    REFUSED = 5
    SYSTEM = 6
    UNEXPECTED = 70
    INTERRUPTED = 130
    BROKEN_PIPE = 141


_FAILURES: dict[type[BaseException], Exit] = {
    OSError: Exit.SYSTEM,
    MemoryError: Exit.SYSTEM,
    DamagedFileError: Exit.DAMAGED,
    CheckpointError: Exit.REFUSED,
    ValueError: Exit.USAGE,
}


def _failure(error: BaseException) -> tuple[Exit, str]:
    code = next(code for kind, code in _FAILURES.items() if isinstance(error, kind))
    text = str(error) or "Out of memory."
    if isinstance(error, OSError) and error.strerror:
        text = f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return code, " ".join([text, *getattr(error, "__notes__", ())])


def _print(text: str) -> None:
    _write(masked(text))


def _say(text: str) -> None:
    print(f"torchstow: {inert(masked(text))}", file=sys.stderr)


def _print_json(value: Any) -> None:
    def hide(value: Any) -> Any:
        if isinstance(value, dict):
            return {hide(key): hide(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [hide(item) for item in value]
        return masked(value) if isinstance(value, str) else value

    _write(json.dumps(hide(value), indent=2))


def _write(text: str) -> None:
    try:
        print(text, flush=True)
    except OSError as error:
        if error.errno == errno.EINVAL:  # Windows' error for a closed pipe
            raise BrokenPipeError from error
        raise


def _inspect(args: Namespace) -> Exit:
    report = stow.inspect(args.path)
    if args.json:
        _print_json(report.to_dict())
    else:
        _print(report.to_text(None if args.all else 100))
    return Exit.OK


def _expanded(path: str) -> list[str]:
    """The files that a pattern stands for. Windows' shells leave that to the program."""
    if "://" in path or os.path.lexists(path) or not any(wildcard in path for wildcard in "*?"):
        return [path]
    return sorted(glob.glob(path.replace("[", "[[]"))) or [path]


def _verify(args: Namespace) -> Exit:
    codes, results = set(), []
    for path in (path for pattern in args.paths for path in _expanded(pattern)):
        try:
            result = stow.verify(path, progress=True)
        except (CheckpointError, OSError) as error:
            code, message = _failure(error)
            status = "damaged" if code is Exit.DAMAGED else "unreadable"
            results.append({"path": path, "status": status, "error": message})
            _say(message)
        else:
            code = Exit.OK if result else Exit.UNVERIFIABLE
            results.append({**dataclasses.asdict(result), "path": path, "status": result.status})
            if not args.json:
                _print(inert(repr(result)))
        codes.add(code)
    if args.json:
        _print_json(results)
    worst_first = (Exit.DAMAGED, Exit.SYSTEM, Exit.REFUSED, Exit.UNVERIFIABLE, Exit.OK)
    return next(code for code in worst_first if code in codes)


def _recipe(args: Namespace) -> Recipe | None:
    if args.bits is None and not args.layer:
        if "group_size" in args or args.zero_point or args.rotate:
            raise ValueError("--group-size, --zero-point and --rotate need --bits.")
        return None
    group_size, widths = getattr(args, "group_size", 32), [("*", args.bits), *args.layer]
    if wrong := [bits for _, bits in widths if bits is not None and not 1 <= bits <= 8]:
        raise ValueError(f"Give 1 to 8 bits, not {wrong[0]}. For 16-bit floats, use --dtype bfloat16.")
    return {
        pattern: None if bits is None else IntxConfig(bits, group_size, args.zero_point, rotate=args.rotate)
        for pattern, bits in widths
    }


def _convert(args: Namespace) -> Exit:
    options = {"dtype": args.dtype, "key": args.key, "max_shard_size": args.max_shard_size}
    options |= {"quantize": _recipe(args), "dequantize": args.dequantize, "calibration": args.calibration}
    options["size"] = args.size
    written = stow.convert(args.source, args.target, progress=True, **options)
    report = stow.inspect(written)
    if args.json:
        summary = {
            name: getattr(report, name) for name in ("path", "format", "files", "file_bytes", "dtypes")
        }
        _print_json(summary | {"tensors": len(report.tensors)})
    else:
        _print(
            inert(f"{written}: {report.format}, {len(report.tensors):,} tensors, {human(report.file_bytes)}")
        )
    return Exit.OK


def _diff(args: Namespace) -> Exit:
    options = {"rtol": args.rtol, "atol": args.atol, "ignore_dtype": args.ignore_dtype}
    keys = args.first_key, args.second_key
    found = stow.diff(args.first, args.second, keys=keys, progress=True, **options)
    if args.json:
        _print_json({"same": not found, "differences": [dataclasses.asdict(each) for each in found]})
    else:
        for each in found:
            _print(inert(f"{each.kind:<8}{each.name}: {each.detail}"))
        _print(f"{len(found):,} difference{'s' * (len(found) != 1)}" if found else "no differences")
    return Exit.DIFFERENT if found else Exit.OK


def _chat(args: Namespace) -> Exit:
    messages = chat(args)
    if args.json:
        _print_json(messages)
    return Exit.OK


_COMMANDS = {"inspect": _inspect, "verify": _verify, "convert": _convert, "diff": _diff, "chat": _chat}


def _run(args: Namespace) -> Exit:
    try:
        return _COMMANDS[args.command](args)
    except RuntimeError as error:
        if "DefaultCPUAllocator" not in str(error):  # torch has no type for this on a CPU
            raise
        raise MemoryError("One tensor is larger than this machine's memory. Use a larger machine.") from error


@contextmanager
def _stopping_as_for_ctrl_c() -> Iterator[None]:
    """A request to terminate, and Ctrl-Break on Windows, raise KeyboardInterrupt and so clean up."""
    is_main = threading.current_thread() is threading.main_thread()  # no other may set handlers
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGBREAK") if is_main and hasattr(signal, name)]
    before = {number: signal.signal(number, signal.default_int_handler) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code."""
    args = parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names that this terminal's encoding lacks
    try:
        with _stopping_as_for_ctrl_c(), warnings.catch_warnings():
            warnings.simplefilter("always", TorchstowWarning)
            warnings.showwarning = lambda message, *where: _say(f"warning: {message}")  # type: ignore[assignment]
            return int(_run(args))
    except KeyboardInterrupt:
        _say("interrupted")
        return int(Exit.INTERRUPTED)
    except BrokenPipeError:  # as after `| head`; keep Python's last flush from failing too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return int(Exit.BROKEN_PIPE)
    except tuple(_FAILURES) as error:
        code, message = _failure(error)
        _say(message)
    except Exception as error:  # Python's own traceback would not be masked, and its 1 means "different"
        code, message = Exit.UNEXPECTED, f"{type(error).__name__}: {error}"
        print(
            *(inert(masked(line)) for line in traceback.format_exc().splitlines()), sep="\n", file=sys.stderr
        )
    if args.json:
        _print_json({"error": message, "exit_code": code})
    return int(code)
