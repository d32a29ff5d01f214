"""Running a model in float32, and seeing what each of some weights is multiplied by, without changing it.

A torch function mode does the work, so any module will do. It hands every operation other values in place of
the model's own tensors, so that the result does not depend on the dtype that the model runs in.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchstow._torch import subclass
from torchstow.cast import exact_values
from torchstow.quant import tensor as stacks
from torchstow.quantize import patches
from torchstow.tensors import slots

_NARROW = "_torchstow_narrow"  # an attribute of a widened copy: its original
_CONVOLUTIONS = (F.conv1d, F.conv2d, F.conv3d)
# The position of the weight among each product's arguments. Its input is the argument before it.
_PRODUCTS = {F.linear: 1, torch.addmm: 2, subclass.GROUPED_MM_FUNCTION: 1} | dict.fromkeys(_CONVOLUTIONS, 1)


class Site(NamedTuple):
    """A matrix that is quantized: a whole weight, or one ``expert`` of a stack."""

    name: str
    expert: int | None = None


def map_tensors(node: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Quicker than ``map_tree``, which matters for the arguments of every operation."""
    if isinstance(node, Tensor):
        return change(node)
    if type(node) in (tuple, list):
        return type(node)(map_tensors(item, change) for item in node)
    return {key: map_tensors(item, change) for key, item in node.items()} if type(node) is dict else node


def widened(tensor: Tensor) -> Tensor:
    if tensor.dtype not in (torch.bfloat16, torch.float16):
        return tensor
    wide = tensor.float()
    if type(wide) is Tensor:
        setattr(wide, _NARROW, tensor)
    return wide


def keeping_weights_narrow() -> AbstractContextManager[Any]:
    """Autograd keeps what :func:`widened` was given, and not its copy: those add up to a float32 model."""

    def pack(saved: Tensor) -> Any:
        narrow = getattr(saved if saved._base is None else saved._base, _NARROW, None)
        return (
            saved.detach()
            if narrow is None
            else (narrow, saved.shape, saved.stride(), saved.storage_offset())
        )

    def unpack(kept: Any) -> Tensor:
        return kept if isinstance(kept, Tensor) else kept[0].float().as_strided(*kept[1:])

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.to_dense().reshape(tensor.shape[:-1].numel(), tensor.shape[-1])


class Product(NamedTuple):
    """One multiplication by a watched matrix."""

    site: Site
    x: Tensor
    inputs: Callable[[Tensor], Tensor] = _as_rows  #: gives ``x`` as [rows, inputs]
    #: Gives the operation's result, or its gradient, as the same rows. None if it is not this product's.
    outputs: Callable[[Tensor], Tensor] | None = _as_rows


class Observer(TorchFunctionMode):
    """While it is active, ``values`` replaces each tensor, and ``watch`` sees each product before it is made.

    Args:
        names: The name of each weight to watch, by its id.
        finish: Given an operation's products and its result, it returns the result to go on with.
    """

    def __init__(
        self,
        values: Callable[[Tensor], Tensor],
        names: Mapping[int, str],
        watch: Callable[[Product], None],
        finish: Callable[[list[Product], Tensor], Tensor] = lambda products, result: result,
    ) -> None:
        super().__init__()
        self._values, self._watch, self._finish = values, watch, finish
        self._sites = {key: Site(name) for key, name in names.items()}
        self._view: tuple[Tensor, Site] | None = None  # the last that was taken of a stack

    def _site(self, tensor: Any) -> Site | None:
        return self._view[1] if self._view and tensor is self._view[0] else self._sites.get(id(tensor))

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.multi_head_attention_forward:
            return self._attention(args, kwargs)
        at = _PRODUCTS.get(func, len(args))
        site = self._site(args[at]) if at < len(args) else None
        products = _products(func, site, args, kwargs) if site else []
        for product in products:
            self._watch(product)
        result = func(*map_tensors(args, self._values), **map_tensors(kwargs, self._values))
        if func in (Tensor.__getitem__, Tensor.transpose) and (site := self._sites.get(id(args[0]))):
            whole = func is Tensor.transpose
            if args[0].ndim == 3 and (whole or (result.ndim == 2 and isinstance(args[1], int | Tensor))):
                self._view = result, site if whole else Site(site.name, int(args[1]) % len(args[0]))
        return self._finish(products, result) if products else result

    def _attention(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """PyTorch shows a mode ``nn.MultiheadAttention`` as one operation, which hides its four products."""
        query, key, value, width, _, in_weight = args[:6]
        out_weight, out_bias = args[11:13]
        if site := self._site(in_weight):
            for inputs in (query,) if query is key and key is value else (query, key, value):
                self._watch(Product(site, inputs, outputs=None))
        for inputs, name in ((query, "q_proj_weight"), (key, "k_proj_weight"), (value, "v_proj_weight")):
            if site := self._site(kwargs.get(name)):
                self._watch(Product(site, inputs, outputs=None))
        # With the identity as its output projection, attention returns what that projection is given.
        before, options = map_tensors((args[:11], kwargs), self._values)
        identity = torch.eye(width, dtype=before[0].dtype, device=query.device)
        arguments: list[Any] = [*before, identity, None]
        mixed, attention_weights = F.multi_head_attention_forward(*arguments, **options)
        return self.__torch_function__(F.linear, (), (mixed, out_weight, out_bias)), attention_weights


def _products(func: Any, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Product]:
    """What an operation multiplies its weight by. A grouped convolution is no product with a whole matrix."""
    x, weight = args[_PRODUCTS[func] - 1], args[_PRODUCTS[func]]
    if func is subclass.GROUPED_MM_FUNCTION:
        routed = partial(stacks.rows_by_matrix, ends=kwargs.get("offs", args[-1]))

        def rows_of(expert: int, result: Tensor) -> Tensor:
            return dict(routed(result))[expert]

        return [Product(Site(site.name, i), rows, outputs=partial(rows_of, i)) for i, rows in routed(x)]
    if func not in _CONVOLUTIONS:
        return [Product(site, x)]
    settings = dict(zip(("bias", "stride", "padding", "dilation", "groups"), args[2:], strict=False)) | kwargs
    settings.pop("bias", None)
    if settings.pop("groups", 1) != 1:
        return []
    inputs = partial(patches.patches, kernel=weight.shape[2:], **settings)
    return [Product(site, x, inputs, partial(patches.outputs, dimensions=weight.ndim - 2))]


def exact_parameters(model: nn.Module, known: Mapping[str, Tensor]) -> dict[int, Tensor]:
    """By id, each tensor's values before any dtype override. ``known`` has some of them, by name."""
    found = {}
    for key, held in slots.registered(model).items():
        exact = known[held.name] if held.name in known else exact_values(held)
        found[key] = held.tensor if exact is None else exact
    return found


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode and no gradients. Afterwards each module is in the mode that it had."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def uncompiled() -> AbstractContextManager[None]:
    """Compiled modules run their plain code, so that an observer sees each operation."""
    return torch.compiler.set_stance("force_eager")


@contextmanager
def in_float32(model: nn.Module) -> Iterator[None]:
    """The model runs in eval mode, and as if its checkpoint had been loaded in float32."""
    exact = exact_parameters(model, {})
    with (
        evaluating(model),
        uncompiled(),
        Observer(lambda t: widened(exact[id(t)]) if id(t) in exact else t, {}, lambda *_: None),
    ):
        yield
