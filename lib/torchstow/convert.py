"""``convert``: each step only rewrites the index, and tensors are read as the writer asks for them."""

import os
import sys
from contextlib import ExitStack
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import nn

from torchstow.cast import Cast, cast_tree
from torchstow.checkpoint.keys import Key, Matcher
from torchstow.checkpoint.reader import Reader, StandIns, open_checkpoint
from torchstow.checkpoint.save import warn_of_classes
from torchstow.errors import CheckpointError, KeyMatchError, UnsupportedError, warn
from torchstow.formats import gguf, model_folder, names, sources
from torchstow.formats.destinations import Destination, conversion_destination
from torchstow.formats.model_folder import ModelFolder
from torchstow.formats.sources import File
from torchstow.formats.writer import Write
from torchstow.importers import unreadable
from torchstow.importers.gguf_folder import folder_of
from torchstow.index.nodes import short_name
from torchstow.progress import Meter, metering, showing
from torchstow.quant.config import Recipe, recipe_as_json
from torchstow.quantize.dequantize import dequantize_tree, requantize_tree, saved_recipe, saved_weights
from torchstow.quantize.driver import quantize_tree
from torchstow.quantize.request import Request
from torchstow.quantize.selection import plan_file
from torchstow.storage import atomic
from torchstow.storage.locations import PathLike, as_argument, locate, names_in, resolved
from torchstow.text import listing, parse_size

if TYPE_CHECKING:
    from torchstow.hf.whole_model import WholeModel


def convert(
    source: File,
    target: PathLike,
    *,
    dtype: torch.dtype | None = None,
    quantize: Recipe | None = None,
    size: int | str | None = None,
    dequantize: bool = False,
    calibration: PathLike | Literal[False] | None = None,
    key: Key | None = None,
    max_shard_size: int | str | None = None,
    model: nn.Module | None = None,
    progress: Meter | bool | None = None,
) -> Path | str:
    """Rewrite a checkpoint one tensor at a time, in memory that depends only on its largest tensor.

    Every byte that is read is compared with its checksum. ``target`` is replaced only when all is
    written. The source is never changed or removed, unless ``target`` names it.

    From a model's or an adapter's folder, such as ``"hf://owner/name"``, to another folder, the config, the
    tokenizer and the model's other files go along, and no others. The result is for ``from_pretrained``,
    after ``import torchstow.hf`` if it is quantized. A folder that holds another model is refused.
    A language model's folder also converts to a :doc:`GGUF file </guide/gguf>`, and back. Writing GGUF, and
    calibrating, need the whole model in memory.

    Args:
        source: A checkpoint in any format: a file, a folder, a shard index, a URL or an open file. Shards are
            merged unless ``max_shard_size`` is given.
        target: A path or a URL. A folder, or a name that ends in ``.safetensors``, gets that format, and
            ``.gguf`` gets GGUF. Another name gets PyTorch's zip format; but from a model's folder or a GGUF
            file, any name that doesn't end as a checkpoint's does is a folder.
        dtype: Cast floating-point tensors; overflow is an error. An optimizer's step counts are kept. For
            float16, BatchNorm layers and an optimizer's state stay in float32, as they need its range.
        quantize: An :class:`IntxConfig`, or a dict from name pattern to config or None. Codes come from
            the file's own values, before any cast. Quantized weights can be taken to fewer bits. A config
            with ``rotate`` needs a language model's folder, and calibrates.
        size: In place of ``quantize``, for a language model: the most that its weights' file may take, such
            as ``"90MB"``. :func:`torchstow.hf.shrink_` finds the bits. With ``progress=True``, what that cost
            is printed.
        dequantize: Write quantized weights as floats, with their rounded values.
        calibration: A UTF-8 file of text like that which a language model will see. Rounding is then fitted
            to it, which takes minutes. By default the model writes its own text for ``size``, ``rotate``
            and a GGUF file of under 8 bits. With False, each weight is only rounded.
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
    request = Request(dtype, quantize, None if size is None else parse_size(size), dequantize, calibration)
    to_gguf = isinstance(target, str | os.PathLike) and locate(target).suffix.lower() == gguf.SUFFIX
    if to_gguf and (key is not None or max_shard_size is not None or model is not None):
        raise ValueError("A GGUF file holds one whole model. Leave out the key, shard size and model.")
    with ExitStack() as stack:
        stack.enter_context(showing(progress is not False))
        reader = stack.enter_context(open_checkpoint(source))
        reader.begin(everything=True)
        index, tree, sharded = reader.index, reader.subtree(key), max_shard_size is not None
        reader.warn_of_subclasses(key)
        was_quantized = saved_recipe(tree) is not None or bool(index.imported)
        # Made only if it is needed: a GGUF file's tensors convert even where we can't write its config.
        own_folder = cache(lambda: folder_of(stack, index, source) if key is None else None)
        is_gguf = isinstance(index, gguf.GgufIndex) and key is None
        if request.quantizes or dequantize or to_gguf:
            named = None if is_gguf or was_quantized else own_folder()
            with reader.explaining():
                unreadable.refuse(tree, named.quantized_by() if named else None)
        if dequantize and not was_quantized:
            warn("Nothing was dequantized: the checkpoint has no quantized weight.")
        if to_gguf or request.calibrates:
            whole = whole_model(stack, own_folder(), reader)
            if progress is True:
                stack.callback(lambda: whole.cost and print(whole.cost, file=sys.stderr))
            if to_gguf:
                return whole.write_gguf(target, request)

        # ``folder`` is copied with its config. ``home`` has the config that will describe the new weights.
        has_config = is_gguf or own_folder() is not None
        to = conversion_destination(target, index, source, sharded=sharded, whole_model=has_config)
        if folder := own_folder() if to.named_folder else None:
            folder.check_target(to.folder)
        home = folder or _folder_around(to, reader, tree)
        if home and home.is_adapter and (quantize is not None or sharded):
            raise UnsupportedError(
                f"{home.location} is an adapter, which PEFT reads only as one file of floats. Quantize or "
                "shard the base model instead."
            )

        loaded = None
        if request.calibrates:
            if to.folder.exists() or not to.named_folder:
                atomic.rehearse(to.file)
            loaded = whole.quantized(request).state_dict()
        elif folder and quantize is not None and model is None:
            model, loaded = _ask_transformers(stack, folder, reader, quantize)
        elif folder and index.imported and not (is_gguf or dequantize) and saved_recipe(tree) is not None:
            _check_packed_keys(folder, reader)
        if loaded is not None:  # quantized already, and under the model's own keys
            reader = stack.enter_context(open_checkpoint(loaded, state_dicts=True))
            tree = reader.subtree(None)
        reader.expect(tree)
        with reader.explaining():
            if quantize is not None and loaded is None:
                tree = requantize_tree(tree, lambda floats: _quantized(reader, floats, quantize, model, cast))
            tree = cast_tree(dequantize_tree(tree) if dequantize else tree, cast)
        write = Write(tree, to, max_shard_size, reader.index.metadata)
        warn_of_classes(write.lost)

        def last_check() -> None:
            reader.finish()
            cast.warn()  # before the target is replaced, in case warnings are errors

        with metering(progress, "converting") as meter:
            written = write.run(meter(write.nbytes), last_check)
        assert written is not None
        if home:
            entry = _config_entry(home, tree, quantize, was_quantized=was_quantized, is_source=home is folder)
            home.write_config(to.folder, short_name(dtype) if dtype else None, entry)
        if folder:
            shards = [to.folder / n for n in names_in(to.folder) if names.is_shard_of(to.file.name, n)]
            folder.copy_to(to.folder, [written, *shards], original=index.sources[-1].location)
    return as_argument(written)


def _config_entry(
    home: ModelFolder, tree: Any, asked: Recipe | None, *, was_quantized: bool, is_source: bool
) -> dict[str, Any] | None:
    """What the config must say of how ``tree``, the converted weights, are quantized."""
    if (recipe := saved_recipe(tree)) is None:
        still_theirs = home.quantized_by() and not was_quantized and (is_source or unreadable.parts_in(tree))
        return home.quantization if still_theirs else None
    if asked is None and is_source and home.quantization and not home.quantized_by():
        return home.quantization
    # The caller's patterns are shorter, but say nothing of weights that kept their codes.
    return model_folder.our_entry(recipe_as_json(recipe if asked is None or was_quantized else asked))


def _folder_around(to: Destination, reader: Reader, tree: Any) -> ModelFolder | None:
    """The model's folder whose weights a write replaces, if any. They must be weights of the same model."""
    family = names.family_of(to.file.name)
    if family is None or (folder := model_folder.find(to.folder)) is None:
        return None
    present = [n for n in names_in(to.folder) if names.family_of(n) == family]
    if to.file.name != family[0] and any(name.startswith(family[0]) for name in present):
        return None  # loaders go on taking the other file
    if folder.is_adapter != (family == names.ADAPTER):
        if not folder.is_adapter:
            return None
        raise UnsupportedError(
            f"{to.folder} is an adapter's folder. Convert into a new one, or to its {names.ADAPTER[0]!r}."
        )
    opened = {resolved(each.location) for each in reader.index.sources if each.location}
    if present and resolved(old := sources.find(to.folder)[0]) not in opened:
        try:
            with open_checkpoint(as_argument(old)) as other:
                before = _shapes(other, other.subtree(None))
        except CheckpointError:  # damaged weights are worth replacing
            return folder
        # Ties and buffers are saved by one writer and not by another, so the keys needn't all be the same.
        after = _shapes(reader, tree)
        shared = before.keys() & after.keys()
        if 2 * len(shared) < len(before) or any(before[name] != after[name] for name in shared):
            raise UnsupportedError(
                f"{to.folder} holds another model, whose config would not fit these weights. Convert into a "
                "new folder. If they are a part of the source, pick them with key=."
            )
    return folder


def _shapes(reader: Reader, tree: Any) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in StandIns(reader, saved_weights(tree)).tree.items()}


def whole_model(stack: ExitStack, folder: ModelFolder | None, reader: Reader) -> "WholeModel":
    """An open checkpoint, as a language model that can be run."""
    if find_spec("transformers") is None:
        raise UnsupportedError("Running the model needs transformers. Run pip install 'torchstow[hf]' first.")
    from torchstow.hf.whole_model import WholeModel  # late, as it imports transformers

    return stack.enter_context(WholeModel(folder, reader))


def _ask_transformers(
    stack: ExitStack, folder: ModelFolder, reader: Reader, recipe: Recipe
) -> tuple[nn.Module | None, dict[str, torch.Tensor] | None]:
    """Only transformers can say which layers a folder's weights belong to. See :func:`hf.folder.read`."""
    if find_spec("transformers") is None:
        warn(
            f"transformers is not installed, so the weights of {folder.location} are chosen by their names. "
            "If it renames this model's keys, it will refuse the result. Then install it, and convert again."
        )
        return None, None
    from torchstow.hf.folder import read  # late, as it imports transformers

    return stack.enter_context(read(folder, reader, recipe))


def _check_packed_keys(folder: ModelFolder, reader: Reader) -> None:
    if find_spec("transformers") is not None:
        from torchstow.hf.folder import refuse_converted_keys  # late, as it imports transformers

        refuse_converted_keys(folder, reader)


def _quantized(reader: Reader, tree: Any, recipe: Recipe, model: nn.Module | None, cast: Cast) -> Any:
    saved = StandIns(reader, saved_weights(tree)).tree
    if model is None:
        return quantize_tree(tree, plan_file(saved, recipe), cast)
    return quantize_tree(tree, plan_file(saved, recipe, model, _saved_names(saved, model)), cast)


def _saved_names(saved: dict[str, torch.Tensor], model: nn.Module) -> dict[str, str]:
    """The file's key for each of the model's, as ``load_model`` would read them."""
    own = dict(model.named_parameters(remove_duplicate=False))
    try:
        matched = Matcher(model, own).match(saved, "", None).saved_names
        if matched.keys() & own.keys():
            return matched
        ways = "no way"
    except KeyMatchError:  # its remedy is rename=, which only load_model has
        ways = "more than one way"
    raise KeyMatchError(
        f"Its keys ({listing(saved, 3)}) fit the model's ({listing(own, 3)}) in {ways}. "
        f"Pick the weights with key=, or leave model= out."
    )
