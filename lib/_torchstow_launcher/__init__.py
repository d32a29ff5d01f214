"""The ``torchstow`` command's entry point.

It is outside the package because importing that loads torch, which takes seconds, and a Ctrl-C during
those would print a traceback.
"""

from _torchstow_launcher.launching import main

__all__ = ["main"]
