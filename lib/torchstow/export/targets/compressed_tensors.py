"""The ``"compressed-tensors"`` target: a model's folder that vLLM, SGLang and transformers load.

Nothing is rounded again. A layer gets the narrowest scheme that holds its codes as they are and that vLLM has
kernels for: 4 or 8 bits, in groups that divide its width.

The format has a ``transform_config`` to say how inputs are rotated. transformers ignores it, and would
compute nonsense without a word, so rotated weights are refused.
"""

import io
import math
import shutil
from contextlib import redirect_stderr
from functools import reduce
from importlib.util import find_spec
from operator import or_
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchstow.errors import ExportError
from torchstow.export.checks import NoRuntime, Runner
from torchstow.export.trace import Inputs, twin
from torchstow.formats import model_folder
from torchstow.formats.names import is_shard
from torchstow.quant.tensor import IntxTensor
from torchstow.storage import system
from torchstow.tensors import slots
from torchstow.text import listing

NAME = "compressed-tensors"
# vLLM joins these layers into one, so they need the same scheme.
_JOINED = {"q_proj": "qkv", "k_proj": "qkv", "v_proj": "qkv", "gate_proj": "gate_up", "up_proj": "gate_up"}


class Scheme(NamedTuple):
    bits: int
    group_size: int  # 0 for one scale in each row
    zero_point: bool

    def __or__(self, other: "Scheme") -> "Scheme":
        """The narrowest that holds the codes of both."""
        group_size = math.gcd(self.group_size, other.group_size)
        return Scheme(max(self.bits, other.bits), group_size, self.zero_point or other.zero_point)


def prepare(model: Any, folder: Path) -> dict[str, Scheme]:
    """The scheme of each layer that stays packed. Refuses whatever can be told before writing."""
    if hasattr(model, "peft_config"):
        raise ExportError("The model has an adapter. Merge it first, with model = model.merge_and_unload().")
    if not hasattr(model, "save_pretrained"):
        raise ExportError(
            f"target={NAME!r} takes a model of transformers, and a {type(model).__name__} is none. "
            "Use target='onnx' or 'torch'."
        )
    _check_folder(folder)
    tables = {id(each.weight) for each in model.modules() if isinstance(each, nn.Embedding)}
    tables.add(id(getattr(model.get_output_embeddings(), "weight", None)))
    joined: dict[str, dict[str, Scheme | None]] = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        path, _, leaf = name.rpartition(".")
        if id(weight) in tables:
            continue
        if isinstance(weight, IntxTensor):
            _check_weight(name, weight)
        if leaf == "weight" and isinstance(model.get_submodule(path), nn.Linear):
            parent, _, role = path.rpartition(".")
            stays_packed = isinstance(weight, IntxTensor) and not weight.config.is_wide
            scheme = _narrowest(weight) if stays_packed else None
            joined.setdefault(f"{parent}.{_JOINED.get(role, role)}", {})[path] = scheme
    schemes: dict[str, Scheme] = {}
    for layers in joined.values():
        if len(found := list(filter(None, layers.values()))) == len(layers):
            schemes |= dict.fromkeys(layers, reduce(or_, found))
    if not schemes:
        raise ExportError(
            "The model has no quantized nn.Linear layer, which is what the format packs. Quantize it with "
            "torchstow.hf.quantize_, or write its floats with save_pretrained."
        )
    return schemes


def _check_weight(name: str, weight: IntxTensor) -> None:
    if weight.config.rotate:
        raise ExportError(
            f"{name!r} is rotated, and transformers would not rotate its inputs. Quantize the float model "
            "without rotate=True, and with calibration=torchstow.hf.sample_batches(model) for less error."
        )
    if len(weight.matrices()) > 1:
        raise ExportError(f"{name!r} is a stack of experts, which this target can't pack. Use target='gguf'.")


def _narrowest(weight: IntxTensor) -> Scheme:
    config, columns = weight.config, weight.shape[1]
    zeros_fit = weight.zeros is None or bool(((weight.zeros >= -8) & (weight.zeros < 8)).all())
    group_size = math.gcd(config.group_size or columns, columns)
    return Scheme(4 if config.bits <= 4 and zeros_fit else 8, group_size % columns, config.zero_point)


def _check_folder(folder: Path) -> None:
    """The folder is replaced whole, so it must be new, or hold such a model."""
    if not folder.is_dir() or not any(folder.iterdir()):
        return
    found = model_folder.find(folder)
    if found is None or found.quantized_by() != NAME:
        raise ExportError(f"{folder} holds other files, which would be lost. Export to a new folder.")


def check_nothing_is_lost(old: Path, new: Path) -> None:
    """Refuse to replace an earlier export to which something was added."""
    entries = sorted(old.iterdir()) if old.is_dir() else []
    if lost := [each.name for each in entries if not (new / each.name).exists() and not is_shard(each.name)]:
        raise ExportError(f"{old} has {listing(lost)}, which would be lost. Export to a new folder.")


def write(model: Any, schemes: dict[str, Scheme], tokenizer: Any, folder: Path) -> list[str]:
    """Fill an empty folder, and return notes for the report."""
    model, widened, unpacked = twin(model), [], []
    for name, scheme in schemes.items():
        layer = model.get_submodule(name)
        weight = layer.weight
        del layer.weight
        for leaf, tensor in _tensors(weight, scheme).items():
            layer.register_buffer(leaf, tensor)
        if scheme.bits != weight.config.bits:
            widened.append(name)
    for held in slots.registered(model).values():
        if isinstance(held.tensor, IntxTensor):
            unpacked.append(held.name)
            held.put(nn.Parameter(held.tensor.dequantize(), requires_grad=False))
    vars(model).pop("hf_quantizer", None)
    floats = [
        name for name, each in model.named_modules() if isinstance(each, nn.Linear) and name not in schemes
    ]
    model.config.quantization_config = _config(schemes, floats)
    with redirect_stderr(io.StringIO()):  # progress bars
        model.save_pretrained(folder)
    for file in folder.glob("*.safetensors"):  # which come private, and a server is often another user
        shutil.copymode(folder / model_folder.CONFIG, file)
    notes = []
    if tokenizer is None:
        notes.append("It has no tokenizer, which a server needs. Pass tokenizer=.")
    else:
        tokenizer.save_pretrained(folder)
    if widened:
        notes.append(f"The codes of {listing(widened, 2)} take more bits there, with the same values.")
    if unpacked:
        notes.append(f"{listing(unpacked, 2)} went in as floats, so quantizing them saved nothing.")
    return notes


def _tensors(weight: IntxTensor, scheme: Scheme) -> dict[str, Tensor]:
    codes, scales, zeros = weight.unpack()
    columns, scales = weight.shape[1], scales.float()
    if weight.config.bits == 1 and zeros is None:  # its two codes stand for half a scale each way
        codes, scales = 2 * codes + 1, scales / 2
    starts = torch.arange(0, columns, scheme.group_size or columns, device=codes.device)
    groups = starts // (weight.config.group_size or columns)  # for each of the scheme's groups, ours
    tensors = {
        "weight_packed": _packed(codes, scheme.bits),
        "weight_scale": scales[:, groups].to(weight.dtype),
        "weight_shape": torch.tensor(weight.shape, device=codes.device),
    }
    if scheme.zero_point:
        zeros = torch.zeros_like(scales, dtype=torch.int8) if zeros is None else zeros
        tensors["weight_zero_point"] = _packed(zeros[:, groups].T, scheme.bits).T.contiguous()
    return tensors


def _packed(codes: Tensor, bits: int) -> Tensor:
    """Each row as int32 words, with the first code in the lowest bits, counted from the most negative."""
    data = F.pad(
        codes.contiguous().view(torch.uint8) + (1 << (bits - 1)), (0, -codes.shape[1] % (32 // bits))
    )
    data = data[:, 0::2] | data[:, 1::2] << 4 if bits == 4 else data
    return data.flatten().view(torch.int32).view(len(codes), -1)


def _config(schemes: dict[str, Scheme], floats: list[str]) -> dict[str, Any]:
    """Only the fields that every release of the library knows, as each runtime pins its own."""
    distinct, groups = list(dict.fromkeys(schemes.values())), {}
    for number, scheme in enumerate(distinct):
        weights = {"num_bits": scheme.bits, "type": "int", "symmetric": not scheme.zero_point}
        weights |= {
            "strategy": "group" if scheme.group_size else "channel",
            "group_size": scheme.group_size or None,
        }
        # Beside "Linear", vLLM would not look for the names of the layers that it joins.
        targets = [name for name in schemes if schemes[name] == scheme] if len(distinct) > 1 else ["Linear"]
        groups[f"group_{number}"] = {"targets": targets, "weights": weights}
    status = {"format": "pack-quantized", "quantization_status": "compressed"}
    return {"quant_method": NAME, **status, "config_groups": groups, "ignore": floats}


class FirstOutput(nn.Module):
    """A model of transformers that gives only its logits or hidden states, and no cache."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.model(*args, **kwargs)[0]


def fits_as_floats(model: nn.Module) -> bool:
    return sum(each.numel() * each.dtype.itemsize for each in model.parameters()) < system.available_memory()


def load(model: Any, folder: Path) -> Runner:
    """Open the folder with transformers, which turns every weight into floats as it first runs."""
    if find_spec("compressed_tensors") is None:
        raise NoRuntime(NAME)

    def run(inputs: Inputs) -> list[Any]:
        with redirect_stderr(io.StringIO()):
            loaded = FirstOutput(type(model).from_pretrained(folder, dtype=model.dtype))
            return [loaded(*inputs.args, **inputs.kwargs)]

    return run
