"""Run a function on several ranks of this machine, from a script or a notebook.

They are started by ``torch.multiprocessing`` and meet through a file, since ``torchrun`` fails on Windows.
"""

import os
import pickle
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

_LOOPBACK = {"linux": "lo", "darwin": "lo0"}


def on_ranks(count: int, work: Callable[..., Any], *args: Any, timeout: float = 600) -> list[Any]:
    """Call ``work(*args)`` in ``count`` new processes, and return what each returned.

    They are in one gloo process group, which on Linux and macOS uses only the loopback interface. What they
    print is dropped unless one of them fails.

    Raises:
        RuntimeError: with the ranks' output, if one fails.
    """
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    if sys.platform in _LOOPBACK:
        environment["GLOO_SOCKET_IFNAME"] = _LOOPBACK[sys.platform]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "job").write_bytes(pickle.dumps((sys.path, cloudpickle.dumps((work, args)))))
        command = [sys.executable, "-c", f"from {__name__} import _launch; _launch({name!r}, {count})"]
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
            raise RuntimeError(f"A rank failed.\n{output}")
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


def _launch(name: str, count: int) -> None:
    """Imports take longer than most jobs, so on Linux they are done once and the ranks are forked."""
    forks = sys.platform == "linux"
    if forks:
        _job(name)
        torch.optim.SGD([torch.zeros(1)])  # the first optimizer imports the compiler
    torch.multiprocessing.start_processes(
        _rank, (name, count), count, start_method="fork" if forks else "spawn"
    )


def _rank(rank: int, name: str, count: int) -> None:
    os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)))  # as torchrun sets them
    os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(count)))
    work, args = _job(name)
    store = dist.FileStore(os.path.join(name, "store"), count)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=timedelta(minutes=5))
    Path(name, str(rank)).write_bytes(cloudpickle.dumps(work(*args)))
    dist.barrier()
    dist.destroy_process_group()
