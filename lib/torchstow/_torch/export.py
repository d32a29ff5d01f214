"""What export needs to know about symbolic sizes, and to watch operators as they run."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.utils import _python_dispatch, _pytree

#: The leaves of nested inputs or outputs, in the order in which an exported program has them.
leaves = _pytree.tree_leaves
flatten = _pytree.tree_flatten
unflatten = _pytree.tree_unflatten

#: ``Tensor.to``, as a functional operator.
TO_COPY = torch.ops.aten._to_copy.default
#: What export records beside each ``Tensor.to``.
ASSERT_METADATA = torch.ops.aten._assert_tensor_metadata.default


def intercepting(
    handler: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any],
) -> AbstractContextManager[Any]:
    """A context in which ``handler(operator, args, kwargs)`` runs every operator on plain tensors."""

    class Mode(_python_dispatch.TorchDispatchMode):
        supports_higher_order_operators = True

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return NotImplemented if types else handler(func, args, kwargs or {})

    return Mode()


def upper_bound(size: int | torch.SymInt) -> float:
    """The most that a traced size can be, which may be infinite."""
    if isinstance(size, int):
        return size
    node: Any = size.node  # each torch release types it differently
    bound = node.shape_env.bound_sympy(node.expr).upper
    return int(bound) if bound.is_Integer else math.inf


def other_shapes(traced: Sequence[Any]) -> Iterator[list[tuple[int, ...] | None]]:
    """For a program's traced inputs, shapes other than the example's that satisfy all it assumes."""
    sizes: list[Any] = [
        n for t in traced if isinstance(t, Tensor) for n in t.shape if isinstance(n, torch.SymInt)
    ]
    if not sizes:
        return
    env = sizes[0].node.shape_env
    known = {symbol: int(value) for symbol, value in env.backed_var_to_val.items()}
    passed = {s for n in traced if isinstance(n, torch.SymInt) for s in n.node.expr.free_symbols}
    symbols = sorted({s for n in sizes for s in n.node.expr.free_symbols} - passed, key=str)

    def allowed(values: dict[Any, int]) -> bool:
        ranges = env.var_to_range
        if not all(max(ranges[s].lower, 2) <= values[s] <= ranges[s].upper for s in symbols):
            return False
        # A symbol that was found to equal another lives on in the guards.
        values = values | {s: env.replace(s).xreplace(values) for s in known if s not in symbols}
        return all(guard.expr.xreplace(values) != False for guard in env.guards)  # noqa: E712 (sympy's)

    seen = [known]
    for changes in ([1, -1], [-1, 1]):
        values = dict(known)
        for symbol in symbols:
            now = known[symbol]
            candidates = [now + change for change in changes] + [now * 2, now // 2]
            values[symbol] = next((n for n in candidates if allowed(values | {symbol: n})), now)
        if values not in seen:
            seen.append(values)
            yield [
                tuple(n if isinstance(n, int) else int(n.node.expr.xreplace(values)) for n in t.shape)
                if isinstance(t, Tensor)
                else None
                for t in traced
            ]


def compile_package(program: torch.export.ExportedProgram, file: Any) -> None:
    """AOTInductor's documented entry points live in a private module."""
    import torch._inductor

    torch._inductor.aoti_compile_and_package(program, package_path=file)


def load_package(file: Any) -> Callable[..., Any]:
    import torch._inductor

    return torch._inductor.aoti_load_package(file)
