"""Where bytes live.

``locations`` turns a path or a URL into a place. ``source`` and ``remote`` read from one, and ``atomic`` and
``upload`` replace one. ``locks`` gives a folder to one writer. ``system`` is all that differs between
operating systems.
"""
