"""Example inputs, in whatever form a user has them, as calls of a model."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from torchstow.quantize.observer import evaluating

_TOGETHER = 8  # single examples that make a batch
_DECODED_TOKENS = 48
_LABELS = ("label", "labels", "target", "y")


class Batch(NamedTuple):
    """The arguments of one call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        return Batch(_mapped(self.args, change), _mapped(self.kwargs, change))

    def tensors(self) -> list[Tensor]:
        found: list[Tensor] = []

        def note(tensor: Tensor) -> Tensor:
            found.append(tensor)
            return tensor

        self.map(note)
        return found

    def run(self, model: nn.Module) -> Any:
        """Call the model on a copy, as it may write into its inputs. They get its device and its dtype."""
        device, dtype = _home(model)

        def copied(tensor: Tensor) -> Tensor:
            is_data = tensor.is_floating_point() and tensor.ndim > 1  # and not, say, a time step
            return tensor.to(device, dtype if is_data else None, copy=True)

        args, kwargs = self.map(copied)
        try:
            return model(*args, **kwargs)
        except Exception as error:
            shapes = ", ".join(str(list(tensor.shape)) for tensor in self.tensors())
            error.add_note(
                f"The model was called on a batch of the examples, with tensors of shape {shapes}. Each item "
                "of a list is a whole batch: join single examples with torch.stack."
            )
            raise


def _mapped(node: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(node, np.ndarray) and node.dtype.kind in "biuf":
        node = torch.tensor(np.ascontiguousarray(node))
    if isinstance(node, Tensor):
        return change(node)
    if type(node) in (tuple, list):
        return type(node)(_mapped(item, change) for item in node)
    return {key: _mapped(item, change) for key, item in node.items()} if isinstance(node, Mapping) else node


def _home(model: nn.Module) -> tuple[torch.device | None, torch.dtype | None]:
    first = next((each for each in model.parameters() if each.is_floating_point()), None)
    return (None, None) if first is None else (None if first.is_meta else first.device, first.dtype)


def batches_of(model: nn.Module, examples: Any) -> Iterator[Batch]:
    """Each batch, as a copy on the model's device and without its labels. See :func:`torchstow.compare`."""
    device, dtype = _home(model)
    # torch.compile's and DataParallel's own forward take anything.
    inner = (
        model.module if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel) else model
    )
    inner = getattr(inner, "_orig_mod", inner)
    parameters = list(inspect.signature(inner.forward).parameters.values())

    def copied(tensor: Tensor) -> Tensor:  # a loader may fill the same buffer again
        from_numpy = tensor.dtype == torch.float64 != dtype
        return tensor.detach().to(device, torch.float32 if from_numpy else None, copy=True)

    is_empty = True
    for item in _items(examples, parameters):
        is_empty = False
        yield _with_decoder_inputs(inner, _as_batch(inner, item, parameters).map(copied))
    if is_empty:
        raise ValueError("The examples are empty. Pass at least one batch.")


def _items(examples: Any, parameters: list[inspect.Parameter]) -> Iterator[Any]:
    """The examples, a batch at a time."""
    if isinstance(examples, str):
        raise TypeError("The examples must be a list of texts, not one str.")
    if isinstance(examples, Tensor | Mapping | Batch) or _is_array(examples):
        yield examples
    elif isinstance(examples, Dataset):
        yield from DataLoader(examples, batch_size=_TOGETHER, generator=torch.Generator())
    elif _is_one_call(examples, parameters):
        yield examples
    elif isinstance(examples, Iterable):
        rest = iter(examples)
        for item in rest:
            yield [item, *islice(rest, _TOGETHER - 1)] if isinstance(item, str) else item
    else:
        raise TypeError(
            f"The examples must be a tensor, a dict, a list of batches or a DataLoader, not "
            f"{type(examples).__name__}."
        )


def _is_array(item: Any) -> bool:
    return isinstance(item, np.ndarray) and item.dtype.kind in "biuf"


def _is_one_call(examples: Any, parameters: list[inspect.Parameter]) -> bool:
    """Whether these are the tensors of one batch, such as ``[images, labels]``, and not several batches."""
    if not isinstance(examples, tuple | list) or not all(isinstance(each, Tensor) for each in examples):
        return False
    if (
        len({(each.ndim, each.dtype) for each in examples}) > 1
        and len({each.shape[:1] for each in examples}) == 1
    ):
        return True
    if len(_required(parameters)) < 2 and _are_pieces(examples):
        return False
    return isinstance(examples, tuple) and 1 < len(examples) <= len(_positional(parameters))


def _are_pieces(tensors: Sequence[Tensor]) -> bool:
    """Whether they are the tuple that ``split`` or ``chunk`` made of one tensor's rows."""
    return all(each.layout is torch.strided and each.ndim for each in tensors) and all(
        a.untyped_storage() is b.untyped_storage()
        and b.storage_offset() == a.storage_offset() + len(a) * a.stride(0)
        for a, b in pairwise(tensors)
    )


def _positional(parameters: list[inspect.Parameter]) -> list[inspect.Parameter]:
    return [each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]


def _as_batch(model: nn.Module, item: Any, parameters: list[inspect.Parameter]) -> Batch:
    if isinstance(item, Batch):
        return item
    if isinstance(item, Tensor) or _is_array(item):
        return Batch((item,), {})
    if isinstance(item, Mapping):
        return _from_dict(item, parameters)
    if not isinstance(item, tuple | list) or not item:
        raise TypeError(
            f"Each batch must be a tuple of the model's arguments, a dict of keyword arguments or one "
            f"tensor, not {type(item).__name__}."
        )
    if _are_texts(item):
        return _from_texts(model, list(item))
    if _are_texts(item[0]):  # with their labels
        return _from_texts(model, list(item[0]))
    if isinstance(item[0], Mapping) and len(item) == 2 and len(_required(parameters)) < 2:
        return _from_dict(item[0], parameters)
    return Batch(_without_labels(item, parameters), {})


def _required(parameters: list[inspect.Parameter]) -> list[str]:
    return [each.name for each in _positional(parameters) if each.default is each.empty]


def _without_labels(
    item: tuple[Any, ...] | list[Any], parameters: list[inspect.Parameter]
) -> tuple[Any, ...]:
    """Labels are what the model has no parameter for. A DataLoader's batch is a list, and there a last
    tensor of one number an example is a label too, unless the model can't do without it."""
    takes_any = any(each.kind is each.VAR_POSITIONAL for each in parameters)
    args = tuple(item if takes_any else item[: len(_positional(parameters))])
    is_optional = isinstance(item, list) and len(item) == len(args) > max(1, len(_required(parameters)))
    return args[:-1] if is_optional and getattr(args[-1], "ndim", None) == 1 else args


def _from_dict(item: Mapping[str, Any], parameters: list[inspect.Parameter]) -> Batch:
    required, names = _required(parameters), {each.name for each in parameters}
    if len(required) == 1 and required[0] not in item:
        inputs = [value for key, value in item.items() if key not in _LABELS]
        is_pair = len(inputs) == 1 < len(item) and required != ["batch"]  # such as "image" and "label"
        return Batch(
            (inputs[0] if is_pair else dict(item),), {}
        )  # a SentenceTransformer takes the dict itself
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
    return Batch((), {k: v for k, v in item.items() if k in names or (takes_any and k not in _LABELS)})


def _are_texts(item: Any) -> bool:
    return isinstance(item, tuple | list) and all(isinstance(each, str) for each in item)


def _from_texts(model: nn.Module, texts: list[str]) -> Batch:
    for name in ("preprocess", "tokenize"):  # sentence-transformers has renamed it
        if callable(tokenize := getattr(model, name, None)):
            return Batch((dict(tokenize(texts)),), {})
    raise TypeError(
        f"The examples are texts, and a {type(model).__name__} has no tokenizer. Pass what yours makes of "
        "them: tokenizer(texts, padding=True, truncation=True, return_tensors='pt')."
    )


def _with_decoder_inputs(model: Any, batch: Batch) -> Batch:
    """An encoder-decoder, such as Whisper, runs only with its decoder's input. It can write that itself."""
    has_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    given = {"decoder_input_ids", "decoder_inputs_embeds", "labels"} & batch.kwargs.keys()
    if not has_decoder or given or len(batch.args) > 1 or not getattr(model, "can_generate", bool)():
        return batch
    inputs = Batch((), dict(zip([model.main_input_name], batch.args, strict=False)) | batch.kwargs)
    dtype = _home(model)[1]
    _, kwargs = inputs.map(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)
    options = {"do_sample": False, "num_beams": 1, "return_dict_in_generate": True}
    with evaluating(model):
        tokens = model.generate(**kwargs, **options, max_new_tokens=_DECODED_TOKENS).sequences
    # A text that ends early is filled up. Nothing that is predicted from its end on counts.
    ends = torch.tensor(model.generation_config.eos_token_id or [], device=tokens.device)
    ended = torch.isin(tokens, ends)
    ended[:, 0] = False  # some models begin with that token too
    mask = (ended.cumsum(1) == 0).long()
    return Batch((), inputs.kwargs | {"decoder_input_ids": tokens, "decoder_attention_mask": mask})
