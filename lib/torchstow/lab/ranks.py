"""Run a function on several ranks of this machine, from a script or a notebook, through ``torchrun``."""

import os
import pickle
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import cloudpickle
import torch.distributed as dist

from torchstow.lab.memory import Usage, _measure

_LOOPBACK = "127.0.0.1"


def on_ranks(count: int, work: Callable[..., Any], *args: Any, timeout: float = 600) -> list[Any]:
    """Call ``work(*args)`` in ``count`` new processes, and return what each returned.

    They are in one gloo process group, over the loopback interface. What they print is dropped unless
    one of them fails.

    Raises:
        RuntimeError: with the ranks' output, if one fails.
    """
    with socket.socket() as free:
        free.bind((_LOOPBACK, 0))
        port = free.getsockname()[1]
    interface = "lo" if sys.platform == "linux" else "lo0"
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": interface, "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "job").write_bytes(pickle.dumps((sys.path, cloudpickle.dumps((work, args)))))
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}"]
        command += [f"--master-addr={_LOOPBACK}", f"--master-port={port}", "--no-python"]
        command += [sys.executable, "-c", f"from {__name__} import _rank; _rank({name!r})"]
        with subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as launcher:
            try:
                output, _ = launcher.communicate(timeout=timeout)
            except BaseException:
                launcher.terminate()  # it then ends the ranks, which a kill would leave running
                launcher.communicate()
                raise
        if launcher.returncode:
            raise RuntimeError(f"torchrun ended with status {launcher.returncode}.\n{output}")
        return [pickle.loads((folder / str(rank)).read_bytes()) for rank in range(count)]


def measure(work: Callable[..., Any], *args: Any) -> Usage:
    """Like :func:`probe`, but in this process, as a rank needs. Linux only."""
    return _measure(work, args, None, None)


def _rank(name: str) -> None:
    sys.path[:], job = pickle.loads(Path(name, "job").read_bytes())
    work, args = pickle.loads(job)
    dist.init_process_group("gloo", timeout=timedelta(minutes=5))
    Path(name, str(dist.get_rank())).write_bytes(cloudpickle.dumps(work(*args)))
    dist.barrier()
    dist.destroy_process_group()
    os._exit(0)  # tearing down the interpreter takes a second, and gloo's threads can abort it
