"""Machines that we don't have, imitated by what they refuse.

An imitation changes a process for good, so :func:`run` gives it one of its own::

    results = imitations.run("mps", "imitations.on_mps")   # {"name of a check": None, or a traceback}

A check is any function of the module whose name begins with ``check_``. It runs in an empty folder.
"""

import importlib
import json
import os
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path


def run(imitation, module):
    """Start an imitation, import a module from tests/, and run its checks."""
    with tempfile.TemporaryDirectory() as folder:
        program = f"import imitations; imitations._run_here({imitation!r}, {module!r}, {folder!r})"
        path = os.pathsep.join([str(Path(__file__).parents[1]), *filter(None, sys.path)])
        command = [sys.executable, "-X", "warn_default_encoding", "-c", program]
        done = subprocess.run(command, env={**os.environ, "PYTHONPATH": path}, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(Path(folder, "results").read_bytes())


def _run_here(imitation, module, folder):
    importlib.import_module(f"imitations.{imitation}").start()
    checks, results = importlib.import_module(module), {}
    for name in [name for name in vars(checks) if name.startswith("check_")]:
        os.chdir(tempfile.mkdtemp(dir=folder))
        try:
            getattr(checks, name)()
            results[name] = None
        except BaseException:
            results[name] = traceback.format_exc(limit=-6)
    Path(folder, "results").write_bytes(json.dumps(results).encode())
