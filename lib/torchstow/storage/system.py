"""All that differs between operating systems. ``posix`` and ``windows`` each give these functions.

``open_to_read(path)``
    An unbuffered file. While it is open or mapped, :func:`replace` and :func:`remove` still work on its name.
``read_at(file, count, offset)``, ``read_into_at(file, buffer, offset)``
    One read, which may be short. Several threads may call these on one file.
``map_file(file, size)``
    A copy-on-write view that lasts as long as anything points into it. None if the system declines, as some
    network file systems do.
``open_file_limit()``
    How many files a process may have open.
``check_replaceable(file)``
    Refuse a name that this system could not give to a new file.
``inherit(new, old)``
    Let those use ``new`` who may use ``old``, if that exists.
``sync(path)``
    Flush a file, or a folder's list of names, to the disk.
``replace(new, target, aside)``
    Rename over a file. Where that takes two steps, the old file is at ``aside`` between them. It raises
    ``EBUSY``, and changes nothing, if something else holds on to the target.
``swap(first, second)``
    Exchange two names in one step, and return whether that was possible.
``remove(file)``, ``empty_trash(folder)``
    Take a file's name away. Bytes that can't be freed yet stay under a hidden name until ``empty_trash``.
``locked(file, wait)``
    Hold a lock that the system drops when the process dies. It yields False where the file system has no
    locks. Without ``wait``, it raises ``BlockingIOError`` if another holds it.
``available_memory()``
    How many more bytes this process can use, counting swap and the cache that the system would drop.
``trim()``
    Give freed memory back to the system.
"""

import sys

if sys.platform == "win32":
    from torchstow.storage import windows as _system
else:
    from torchstow.storage import posix as _system

open_to_read = _system.open_to_read
read_at = _system.read_at
read_into_at = _system.read_into_at
map_file = _system.map_file
open_file_limit = _system.open_file_limit
check_replaceable = _system.check_replaceable
inherit = _system.inherit
sync = _system.sync
replace = _system.replace
swap = _system.swap
remove = _system.remove
empty_trash = _system.empty_trash
locked = _system.locked
available_memory = _system.available_memory
trim = _system.trim
