"""The command line's grammar and help."""

import argparse
from collections.abc import Callable
from importlib import metadata
from typing import NoReturn

import torch

from torchstow.text import masked, parse_size

_DTYPES = {
    **dict.fromkeys(("float32", "fp32", "f32", "float"), torch.float32),
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16", "f16", "half"), torch.float16),
    **dict.fromkeys(("float64", "fp64", "f64", "double"), torch.float64),
}
_EXIT_CODES = """\
exit codes:
  0    success; for diff, no difference
  1    diff found differences
  2    the command line is wrong
  3    a file is damaged
  4    verify found no damage, but a file has no checksums
  5    refused: not a checkpoint, no such key, or a value that the target can't hold
  6    a file is missing, or the system refused: permissions, disk space, memory
  70   an unexpected error, with its traceback
  130  interrupted; an existing target is whole"""
_CHECKPOINT = "a file in any format, a folder, or a shard index"


def _dtype(text: str) -> torch.dtype:
    name = text.strip().lower().removeprefix("torch.")
    if name not in _DTYPES:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not float32, bfloat16, float16 or float64. For integer weights, use --bits."
        )
    return _DTYPES[name]


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _group_size(text: str) -> int | None:
    if text.strip().lower() in ("channel", "none"):
        return None
    if not text.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a number, such as 32, nor 'channel'.")
    return int(text)


def _layer_bits(text: str) -> tuple[str, int | None]:
    pattern, _, bits = (part.strip() for part in text.rpartition("="))
    if not pattern or not (bits.isdecimal() or bits.lower() == "float"):
        raise argparse.ArgumentTypeError(f"{text!r} is not like embed_tokens=8 or lm_head=float.")
    return pattern, int(bits) if bits.isdecimal() else None


def _at_least(least: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := type(least)(text)) < 2**63:
            raise argparse.ArgumentTypeError(f"{text!r} is not a number from {least} up.")
        return value

    return number


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(masked(message))  # it quotes the arguments


def parser() -> argparse.ArgumentParser:
    top = _Parser(
        prog="torchstow",
        description="Inspect, verify, convert and compare checkpoints, running no code in them, and chat.",
        epilog=_EXIT_CODES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    top.add_argument("--version", action="version", version=f"torchstow {metadata.version('torchstow')}")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, *examples: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(
            name,
            help=summary,
            description=summary[0].upper() + summary[1:] + ".",
            epilog="examples:\n"
            + "".join(f"  torchstow {name} {line}\n" for line in examples)
            + "\n"
            + _EXIT_CODES,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        sub.add_argument("--json", action="store_true", help="print the result, or the error, as JSON")
        return sub

    inspect = command(
        "inspect", "list what a checkpoint holds, without reading its tensors", "model.pt", "my-model/ --json"
    )
    inspect.add_argument("path", help=_CHECKPOINT)
    inspect.add_argument("--all", action="store_true", help="list every tensor, not just the first 100")

    verify = command("verify", "check every byte against its checksum", "model.pt", "runs/*.ckpt")
    verify.add_argument("paths", nargs="+", metavar="path", help=_CHECKPOINT)

    convert = command(
        "convert",
        "change format, cast, quantize, pick, shard or merge, one tensor at a time",
        "last.ckpt model.safetensors --key state_dict --dtype bf16",
        "my-model/ small.safetensors --bits 4 --layer v_proj=8",
        "hf://HuggingFaceTB/SmolLM2-135M-Instruct small --size 90MB",
        "hf://HuggingFaceTB/SmolLM2-135M-Instruct model.gguf --bits 4 --calibration my-text.txt",
        "model.pt my-model/ --max-shard-size 5GB",
    )
    convert.add_argument("source", help=_CHECKPOINT)
    convert.add_argument(
        "target",
        help="*.safetensors, *.pt, *.gguf, or a folder: end a new one in /, except from a whole model",
    )
    convert.add_argument("--key", help="keep only this part: a key, a dotted path, or a prefix to strip")
    convert.add_argument("--dtype", type=_dtype, help="cast floats to float32, bfloat16, float16 or float64")
    convert.add_argument(
        "--max-shard-size", type=_size, metavar="SIZE", help="split the target, as in 5GB or 500MiB"
    )
    quantize = convert.add_argument_group("quantization")
    quantize.add_argument(
        "--bits", "--quantize", type=int, metavar="N", help="1 to 8 bits; heads and embeddings get 8"
    )
    quantize.add_argument(
        "--size",
        type=_size,
        help="in place of --bits: fit a language model into this size, as in 90MB; takes minutes",
    )
    quantize.add_argument(
        "--group-size",
        type=_group_size,
        default=argparse.SUPPRESS,
        metavar="N",
        help="weights that share a scale (default 32), or 'channel'",
    )
    quantize.add_argument("--zero-point", action="store_true", help="give each group a zero point too")
    quantize.add_argument(
        "--rotate",
        action="store_true",
        help="far less error for a language model's folder; runs the model, which takes minutes",
    )
    calibration = quantize.add_mutually_exclusive_group()
    calibration.add_argument(
        "--calibration",
        metavar="FILE",
        help="fit a language model's rounding to this text; by default it writes its own, if needed",
    )
    calibration.add_argument(
        "--no-calibration",
        dest="calibration",
        action="store_const",
        const=False,
        help="only round, which takes seconds and has more error",
    )
    quantize.add_argument("--dequantize", action="store_true", help="write quantized weights as floats")
    quantize.add_argument(
        "--layer",
        type=_layer_bits,
        action="append",
        default=[],
        metavar="PATTERN=BITS",
        help="other bits, or 'float', for the layers whose names match; can be repeated",
    )

    diff = command(
        "diff",
        "compare two checkpoints' keys, shapes, dtypes and values",
        "model.pt model.safetensors",
        "last.ckpt half.safetensors --first-key state_dict --ignore-dtype --rtol 0.01",
    )
    diff.add_argument("first", help=_CHECKPOINT)
    diff.add_argument("second", help="another")
    diff.add_argument("--atol", type=float, default=0.0, help="absolute tolerance (default 0)")
    diff.add_argument("--rtol", type=float, default=0.0, help="tolerance relative to the first (default 0)")
    diff.add_argument("--ignore-dtype", action="store_true", help="where dtypes differ, compare only values")
    diff.add_argument("--first-key", metavar="KEY", help="compare only this part of the first")
    diff.add_argument("--second-key", metavar="KEY", help="compare only this part of the second")

    chat = command(
        "chat",
        "talk with a language model; each line of input is a message",
        "small/",
        "model.gguf --system 'Answer in one sentence.'",
        "HuggingFaceTB/SmolLM2-135M-Instruct --bits 8",
    )
    chat.add_argument("model", help="a model's folder, its name on the Hugging Face Hub, or a GGUF file")
    chat.add_argument("--system", metavar="TEXT", help="an instruction that comes before the conversation")
    chat.add_argument(
        "--bits", type=int, choices=range(1, 9), metavar="N", help="quantize float weights, for speed: try 8"
    )
    chat.add_argument(
        "--temperature", type=_at_least(0.0), help="0 takes the likeliest token; default: the model's, or 0.7"
    )
    chat.add_argument("--seed", type=_at_least(0), help="makes sampling repeatable")
    chat.add_argument("--max-new-tokens", type=_at_least(1), metavar="N", help="the longest answer")
    return top
