"""Open the course in JupyterLab, on any system. First run ``pip install ".[site]"``.

The notebooks are made from the scripts in ``tutorials``, and copied to ``build/notebooks``. One that is there
already may hold your work, so it is left alone: delete it to get a fresh one. Arguments go to JupyterLab.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
FOLDER = ROOT / "build" / "notebooks"


def main() -> int:
    print("Making the notebooks. This takes a minute.", flush=True)
    sphinx = [sys.executable, "-m", "sphinx", "-q", "-t", "notebooks", "-c", ".", "source", "build/lab"]
    if status := subprocess.call(sphinx, cwd=ROOT, env=os.environ | {"TUTORIALS": "none"}):
        return status
    FOLDER.mkdir(parents=True, exist_ok=True)
    for notebook in (ROOT / "source" / "tutorials" / "notebooks").glob("*.ipynb"):
        if not (FOLDER / notebook.name).exists():
            shutil.copy(notebook, FOLDER)

    from jupyterlab.labapp import LabApp

    LabApp.launch_instance([f"--notebook-dir={FOLDER}", str(FOLDER / "0_start.ipynb"), *sys.argv[1:]])
    return 0


if __name__ == "__main__":
    sys.exit(main())
