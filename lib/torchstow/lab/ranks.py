"""Run a function on several ranks of this machine, from a script or a notebook, through ``torchrun``."""

import os
import pickle
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import cloudpickle
import psutil
import torch
import torch.distributed as dist

from torchstow.lab.memory import Usage, _measure

_LOOPBACK = "127.0.0.1"
_ENVIRONMENT = {
    "linux": {"GLOO_SOCKET_IFNAME": "lo"},
    "darwin": {"GLOO_SOCKET_IFNAME": "lo0"},
    "win32": {"USE_LIBUV": "0"},  # PyTorch is built without libuv there
}


def on_ranks(count: int, work: Callable[..., Any], *args: Any, timeout: float = 600) -> list[Any]:
    """Call ``work(*args)`` in ``count`` new processes, and return what each returned.

    They are in one gloo process group, which on Linux and macOS uses only the loopback interface. What they
    print is dropped unless one of them fails.

    Raises:
        RuntimeError: with the ranks' output, if one fails.
    """
    environment = {**os.environ, **_ENVIRONMENT.get(sys.platform, {}), "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "job").write_bytes(pickle.dumps((sys.path, cloudpickle.dumps((work, args)))))
        (folder / "rank.py").write_text(f"from {__name__} import _rank\n_rank({name!r})\n", "utf-8")
        command = [sys.executable, "-c", f"from {__name__} import _torchrun; _torchrun({name!r}, {count})"]
        with subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
        ) as launcher:
            try:
                output, _ = launcher.communicate(timeout=timeout)
            except BaseException:
                _kill_tree(launcher.pid)
                launcher.communicate()
                raise
        if launcher.returncode:
            raise RuntimeError(f"torchrun ended with status {launcher.returncode}.\n{output}")
        return [pickle.loads((folder / str(rank)).read_bytes()) for rank in range(count)]


def _kill_tree(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        for process in [(top := psutil.Process(pid)), *top.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def measure(work: Callable[..., Any], *args: Any) -> Usage:
    """Like :func:`probe`, but in this process, as a rank needs."""
    return _measure(work, args, None, None)


def _job(name: str) -> Any:
    sys.path[:], job = pickle.loads(Path(name, "job").read_bytes())
    return pickle.loads(job)


def _torchrun(name: str, count: int) -> None:
    """Imports take longer than most jobs, so on Linux they are done once and torchrun forks the ranks."""
    from torch.distributed.run import main

    forks = sys.platform == "linux"
    if forks:
        _job(name)
        torch.optim.SGD([torch.zeros(1)])  # the first optimizer imports the compiler
    with socket.socket() as free:
        free.bind((_LOOPBACK, 0))
        port = free.getsockname()[1]
    options = [f"--nproc-per-node={count}", f"--master-addr={_LOOPBACK}", f"--master-port={port}"]
    options += [f"--log-dir={name}/logs"]
    main([*options, f"--start-method={'fork' if forks else 'spawn'}", "--run-path", f"{name}/rank.py"])


def _rank(name: str) -> None:
    work, args = _job(name)
    dist.init_process_group("gloo", timeout=timedelta(minutes=5))
    Path(name, str(dist.get_rank())).write_bytes(cloudpickle.dumps(work(*args)))
    dist.barrier()
    dist.destroy_process_group()
