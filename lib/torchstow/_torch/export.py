"""What export needs of PyTorch's internals: symbolic sizes, compiled modules, and operators as they run."""

import inspect
import math
import shlex
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch._dispatch.python import enable_python_dispatcher
from torch.utils import _python_dispatch, _pytree

#: The leaves of nested inputs or outputs, in the order in which an exported program has them.
leaves = _pytree.tree_leaves
flatten = _pytree.tree_flatten
unflatten = _pytree.tree_unflatten

#: A context in which operators take tensors of symbolic size, which not all of their C++ kernels do.
symbolic_sizes = enable_python_dispatcher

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


def uncompiled(value: Any) -> Any:
    """The module or function that was given to ``torch.compile``. Anything else comes back as it is."""
    while isinstance(value, nn.Module) and "_orig_mod" in value._modules:
        value = value._modules["_orig_mod"]
    if inspect.isfunction(value) and hasattr(value, "_torchdynamo_orig_callable"):
        method = inspect.unwrap(value, stop=inspect.ismethod)  # PyTorch's own methods get two wrappers
        return method if inspect.ismethod(method) else value._torchdynamo_orig_callable
    return value


def dynamic_dims(model: nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> dict[int, dict[int, Any]]:
    """What ``dynamic_shapes`` says: by each tensor's id, the ``Dim`` of each axis that may vary."""
    from torch.export.dynamic_shapes import _combine_args, _tree_map_with_path

    named: Any = _combine_args(model, args, kwargs)
    if isinstance(dynamic_shapes, tuple | list):
        named = type(dynamic_shapes)(named.values())
    found: dict[int, dict[int, Any]] = {}

    def note(path: Any, value: Any, spec: Any) -> None:
        if isinstance(value, Tensor) and isinstance(spec, dict | tuple | list):
            dims = spec.items() if isinstance(spec, dict) else enumerate(spec)
            fixed = (None, torch.export.Dim.STATIC)
            found[id(value)] = {i: dim for i, dim in dims if not isinstance(dim, int) and dim not in fixed}

    _tree_map_with_path(note, named, dynamic_shapes, tree_name="inputs")
    return found


@contextmanager
def recurrent_layers_as_loops() -> Iterator[None]:
    """The tracer otherwise unrolls an LSTM or a GRU over the example's length, which fixes that length."""
    from torch._dynamo import reset_code
    from torch._higher_order_ops.while_loop import while_loop
    from torch.export import _patches

    # Dynamo keeps the last model's loop, and to ask whether that fits would fix this model's sizes to its.
    for code in filter(inspect.iscode, while_loop.__code__.co_consts):
        reset_code(code)

    def forget_kernels() -> None:  # each operator remembers the kernel that it last ran
        for op in (torch.ops.aten.lstm.input, torch.ops.aten.gru.input):
            op._dispatch_cache.clear()

    try:
        with (
            _patches.register_lstm_while_loop_decomposition(),
            _patches.register_gru_while_loop_decomposition(),
        ):
            forget_kernels()
            yield
    finally:
        forget_kernels()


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
    """Compile with AOTInductor, and leave this machine's paths out of the package.

    They would get there through debug information, through ``__FILE__`` in error messages, and through
    the compiler's command line, which is a comment in each source.
    """
    from unittest import mock

    import torch._inductor
    from torch._inductor import cpp_builder
    from torch._inductor.package import package_aoti
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    # Inductor has no setting for a compiler flag. It puts a dash before each of these. MSVC has no such flag.
    folders = (
        [] if sys.platform == "win32" else [sys.base_prefix, Path(torch.__file__).parents[1], cache_dir()]
    )
    flags = [f"ffile-prefix-map={shlex.quote(str(folder))}=." for folder in folders]
    usual = cpp_builder._get_warning_all_cflag
    options = {"aot_inductor.package": True, "aot_inductor.enable_line_tables": False}
    options = {name: v for name, v in options.items() if name in torch._inductor.list_options()}
    with mock.patch.object(cpp_builder, "_get_warning_all_cflag", lambda *a, **k: usual(*a, **k) + flags):
        module: Any = program.module(check_guards=False)
        files: Any = torch._inductor.aot_compile(module, *program.example_inputs, options=options)
    with tempfile.TemporaryDirectory() as scratch:
        # The sources go in empty: nothing compiles them again, but torch 2.11 finds the rest by their names.
        empty = {name: Path(scratch, Path(name).name) for name in files if str(name).endswith(".cpp")}
        for source in empty.values():
            source.touch()
        package_aoti(file, [str(empty[name]) if name in empty else name for name in files])


def load_package(file: Any) -> Callable[..., Any]:
    import torch._inductor

    return torch._inductor.aoti_load_package(file)
