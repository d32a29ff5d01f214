"""A file that a checkpoint names, which must lie inside that checkpoint's folder on every system."""

import re
from pathlib import PureWindowsPath

from torchstow.storage.locations import Location

# On Windows these are devices in any folder and with any suffix, and reading one may never return.
_DEVICE = re.compile(r"(CON|CONIN\$|CONOUT\$|PRN|AUX|NUL|(COM|LPT)[0-9¹²³]) *(\..*)?", re.IGNORECASE)


def inside(folder: Location, name: object) -> Location | None:
    """The file with this relative name, in which either slash separates; None if the name may lead elsewhere.

    >>> from pathlib import Path
    >>> [inside(Path("model"), name) for name in ("../x", "/x", "C:x", "a/C:x")]
    [None, None, None, None]
    """
    if not isinstance(name, str) or "\0" in name:
        return None
    path = PureWindowsPath(name)
    if path.anchor or not path.parts:
        return None
    for part in path.parts:
        # Windows drops a name's last dots and spaces. In a URL, "::" would chain another address.
        if not part.strip(". ") or PureWindowsPath(part).drive or "::" in part or _DEVICE.fullmatch(part):
            return None
    return folder / "/".join(path.parts)
