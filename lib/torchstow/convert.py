"""``convert``: each step only rewrites the index, and tensors are read as the writer asks for them."""

import dataclasses
import os
from collections.abc import Iterator
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from torchstow.cast import Cast
from torchstow.checkpoint.keys import Matcher
from torchstow.checkpoint.reader import Key, Reader, StandIns, open_checkpoint
from torchstow.checkpoint.save import warn_of_classes
from torchstow.errors import KeyMatchError, warn
from torchstow.formats import model_folder
from torchstow.formats.destinations import destination
from torchstow.formats.model_folder import METHOD, QUANTIZATION, ModelFolder
from torchstow.formats.sources import File
from torchstow.formats.writer import Write
from torchstow.index import blocks
from torchstow.index.blocks import Block, ComputedBlock, as_buffer, blaming_damage, runs
from torchstow.index.live import materialize, read_tensor
from torchstow.index.nodes import Composite, Stored, is_tensor, short_name
from torchstow.index.repack import pack
from torchstow.progress import Meter, metering
from torchstow.quant import stored
from torchstow.quant.config import Recipe, needs_calibration, recipe_as_json
from torchstow.quantize.saved import quantize_tree
from torchstow.quantize.selection import Choice, plan_file, plan_model, rotates, warn_of_floats
from torchstow.storage.locations import PathLike, locate
from torchstow.tensors.trees import collect, dotted, map_tree, walk
from torchstow.text import listing


def convert(
    source: File,
    target: PathLike,
    *,
    dtype: torch.dtype | None = None,
    quantize: Recipe | None = None,
    dequantize: bool = False,
    key: Key | None = None,
    max_shard_size: int | str | None = None,
    model: nn.Module | None = None,
    progress: Meter | bool | None = None,
) -> Path | str:
    """Rewrite a checkpoint one tensor at a time, in memory that depends only on its largest tensor.

    Every byte that is read is compared with its checksum. ``target`` is replaced only when all is
    written. The source is never changed or removed, unless ``target`` names it.

    From a model's folder, such as ``"hf://owner/name"``, to another folder, the config and the tokenizer go
    along. The result is for ``from_pretrained``, after ``import torchstow.hf`` if it is quantized.

    Args:
        source: A checkpoint in any format: a file, a folder, a shard index, a URL or an open file. Shards are
            merged unless ``max_shard_size`` is given.
        target: A path or a URL. It gets safetensors if it is a folder or ends in ``.safetensors``, and
            otherwise PyTorch's zip format.
        dtype: Cast floating-point tensors; overflow is an error. An optimizer's step counts are kept,
            and so are 8-bit weights with their scales.
        quantize: An :class:`IntxConfig`, or a dict from name pattern to config or None. Codes come from
            the file's own values, before any cast. A config with ``rotate`` needs a language model's folder,
            and runs the whole model.
        dequantize: Write quantized weights as floats, with their rounded values.
        key: Keep only this part: a key, a dotted path such as ``"ema.model"``, or a prefix to strip.
        max_shard_size: Split the result over files of at most this size, such as ``"5GB"``.
        model: The module that the file is for, which may be on the meta device. It decides which weights
            are quantized, and along which axis. Without it, that is told from names and shapes.
        progress: True shows a bar. Or a function that is given the total number of bytes, and returns a
            function to call with each step.

    Returns:
        The path of the file that was written, or of the index of the shards. A URL comes as a string.

    Warns:
        PrecisionWarning: The cast rounded values, or made small ones zero. It names the tensors.
        TorchstowWarning: Matrices that ``quantize`` asks for stayed in float.

    >>> stow.save(nn.Linear(64, 32), "model.pt")
    >>> small = stow.convert("model.pt", "small.safetensors", quantize=stow.IntxConfig(bits=4))
    >>> stow.load(small)["weight"]
    IntxTensor(shape=(32, 64), 4-bit, group 32, dtype=torch.float32, 1,152 bytes)
    """
    cast = Cast(dtype)
    if model is not None and quantize is None:
        raise ValueError("model= only guides quantization. Pass quantize= too, or leave it out.")
    if dequantize and quantize is not None:
        raise ValueError("Quantize or dequantize, not both. For other bits, start from the float checkpoint.")
    with ExitStack() as stack:
        reader = stack.enter_context(open_checkpoint(source))
        to = destination(target, sharded=max_shard_size is not None, source=reader.index, source_path=source)
        reader.begin(everything=True)
        whole_model = key is None and to.named_folder and isinstance(source, str | os.PathLike)
        folder = model_folder.find(locate(source)) if whole_model else None  # type: ignore[arg-type]
        changes = _config_changes(folder, dtype, quantize, dequantize) if folder else {}
        if folder and quantize is not None and model is None and (adapter := _transformers_adapter(folder)):
            model, loaded = stack.enter_context(adapter.read(folder, reader, quantize))
            if loaded is not None:  # quantized already, and under the model's own keys
                reader, quantize = stack.enter_context(open_checkpoint(loaded, state_dicts=True)), None
        tree = reader.subtree(key)
        reader.warn_of_subclasses(key)
        reader.expect(tree)
        with reader.explaining():
            if quantize is not None:
                tree = quantize_tree(tree, _chosen(reader, tree, quantize, model), cast)
            tree = cast_tree(dequantize_tree(tree) if dequantize else tree, cast)
        write = Write(tree, to, max_shard_size, reader.index.metadata)
        warn_of_classes(write.lost)

        def last_check() -> None:
            reader.finish()
            cast.warn()  # before the target is replaced, in case warnings are errors

        with metering(progress, "converting") as meter:
            written = write.run(meter(write.nbytes), last_check)
        if folder:
            folder.complete(to.folder, changes)
    return written if isinstance(written, Path) else str(written)


def _config_changes(
    folder: ModelFolder, dtype: torch.dtype | None, recipe: Recipe | None, dequantize: bool
) -> dict[str, Any]:
    changes: dict[str, Any] = {"dtype": short_name(dtype), "torch_dtype": None} if dtype else {}
    method = (folder.config.get(QUANTIZATION) or {}).get("quant_method", METHOD)
    if method != METHOD:  # another library's entry, which still describes that library's weights
        return changes
    if recipe is not None:
        rotates(recipe)  # which refuses anything but a recipe
        changes[QUANTIZATION] = {"quant_method": METHOD, "recipe": recipe_as_json(recipe)}
    return changes | ({QUANTIZATION: None} if dequantize else {})


def _transformers_adapter(folder: ModelFolder) -> ModuleType | None:
    """Only transformers can say which layers a folder's weights belong to."""
    if find_spec("transformers") is None:
        warn(
            f"transformers is not installed, so the weights of {folder.location} are chosen by their names. "
            "If it renames this model's keys, it will refuse the result. Then install it, and convert again."
        )
        return None
    from torchstow.hf import folder as adapter  # late, as it imports transformers

    return adapter


def _chosen(
    reader: Reader, tree: Any, recipe: Recipe, model: nn.Module | None
) -> dict[str, tuple[Stored, Choice]]:
    """The weights to quantize, by name. It warns of those that stay in float."""
    if rotates(recipe):
        raise needs_calibration()
    nodes = {dotted(path): node for path, node in walk(tree, stored.is_weight) if stored.is_weight(node)}
    everything = StandIns(reader, nodes).tree
    dense = {name: tensor for name, tensor in everything.items() if type(nodes[name]) is Stored}
    choices = plan_file(dense, recipe) if model is None else _plan_with(model, dense, recipe)
    if choices:
        warn_of_floats(everything, choices, recipe)
    else:
        matrices = [name for name, tensor in dense.items() if tensor.ndim >= 2 and tensor.is_floating_point()]
        left = f" All of the checkpoint stays as it is: {listing(matrices)}." if matrices else ""
        warn(f"Nothing was quantized: the config selects no float matrix named 'weight'.{left}")
    return {name: (nodes[name], choice) for name, choice in choices.items()}


def _plan_with(model: nn.Module, saved: dict[str, Tensor], recipe: Recipe) -> dict[str, Choice]:
    own = dict(model.named_parameters(remove_duplicate=False))
    saved_names, wanted = _saved_names(saved, model, own), plan_model(model, recipe)
    chosen = {key: name for key, name in saved_names.items() if key in wanted}
    if wrong := [name for key, name in chosen.items() if saved[name].shape != own[key].shape]:
        raise KeyMatchError(
            f"The shapes of {listing(wrong)} are not the model's. Pass the model that was saved."
        )
    return {name: wanted[key] for key, name in chosen.items()}


def _saved_names(saved: dict[str, torch.Tensor], model: nn.Module, own: dict[str, Any]) -> dict[str, str]:
    """The file's key for each of the model's, as ``load_model`` would read them."""
    try:
        names = Matcher(model, own).match(saved, "", None).saved_names
        if names.keys() & own.keys():
            return names
        ways = "no way"
    except KeyMatchError:  # its remedy is rename=, which only load_model has
        ways = "more than one way"
    raise KeyMatchError(
        f"Its keys ({listing(saved, 3)}) fit the model's ({listing(own, 3)}) in {ways}. "
        f"Pick the weights with key=, or leave model= out."
    )


# A cast of an index's tree. Nothing is read until the writer asks for it.


class _CastBlock(ComputedBlock):
    """Another block's elements in a new dtype. It is written a piece at a time, however large it is."""

    def __init__(self, name: str, block: Block, old: torch.dtype, new: torch.dtype, cast: Cast) -> None:
        flat = Stored(block, old, (block.nbytes // old.itemsize,), (1,))
        super().__init__(flat.shape[0] * new.itemsize, lambda: cast(name, read_tensor(flat)), [block])
        self._name, self._old, self._cast = name, old, cast

    def pieces(self) -> Iterator[memoryview]:
        with blaming_damage(self):
            for values in runs(self.inputs[0], self._old, max(1, blocks.CHUNK // 16)):
                yield as_buffer(self._cast(self._name, values).view(torch.uint8))


def _relabelled(name: str, node: dict[str, Any], cast: Cast) -> dict[str, Any]:
    """A quantized weight only changes the dtype that it reports. Only float16 can overflow."""
    weight = materialize(node, device="meta", leave=stored.decoded)
    if cast.changes(name, weight.dtype) and cast.dtype is torch.float16:
        weight = materialize(node, mmap=False, leave=stored.decoded)
    fields = stored.encode(cast(name, weight))  # type: ignore[arg-type]
    return node | {field: value for field, value in fields.items() if not isinstance(value, torch.Tensor)}


def cast_tree(tree: Any, cast: Cast) -> Any:
    """Cast whole blocks, once they hold nothing but what the tensors show. That keeps the sharing."""
    if (dtype := cast.dtype) is None:
        return tree
    tree = pack(tree)
    weights = [(path, node) for path, node in walk(tree, stored.is_weight) if stored.is_weight(node)]
    cast.keep_scales((dotted(path), node) for path, node in weights if is_tensor(node))
    made: dict[tuple[Block, torch.dtype], Block] = {}
    replaced: dict[int, Any] = {}

    def dense(name: str, node: Any) -> Any:
        if type(node) is not Stored or not cast.changes(name, node.dtype):
            return node
        if (node.block, node.dtype) not in made:
            made[node.block, node.dtype] = _CastBlock(name, node.block, node.dtype, dtype, cast)
        return Stored(made[node.block, node.dtype], dtype, node.shape, node.stride, node.offset, node.traits)

    for path, node in weights:
        name = dotted(path)
        if id(node) in replaced:
            continue
        if stored.is_encoded(node):
            replaced[id(node)] = _relabelled(name, node, cast)
        elif type(node) is Composite and node.kind != "storage" and cast.changes(name, node.dtype):
            parts = tuple(dense(name, part) for part in node.parts)
            replaced[id(node)] = dataclasses.replace(node, dtype=dtype, parts=parts)
        elif type(node) is Stored and (node.shape or path[-1:] != ("step",)):  # bfloat16 can't count past 256
            replaced[id(node)] = dense(name, node)
    return map_tree(tree, lambda node: replaced.get(id(node), node))


# The quantized weights of an index's tree as floats. Nothing is read until the writer asks for it.


def dequantize_tree(tree: Any) -> Any:
    """Each gets the dtype that it reports, and tied ones stay tied."""
    made: dict[object, Stored] = {}

    def as_floats(node: Any) -> Any:
        if not stored.is_encoded(node):
            return node
        if (tie := stored.identity(node)) not in made:
            like = materialize(node, device="meta", leave=stored.decoded)
            made[tie] = Stored.lazy(
                like.dtype,
                like.shape,
                lambda: materialize(node, mmap=False, leave=stored.decoded).dequantize(),
                [part.block for part in collect(node, Stored)],
            )
        return made[tie]

    result = map_tree(tree, as_floats)
    if not made:
        warn("Nothing was dequantized: the checkpoint has no quantized weight.")
    return result
