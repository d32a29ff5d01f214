"""Where a file is: a local :class:`~pathlib.Path`, or a :class:`Url` that answers the same questions."""

import functools
import os
import posixpath
import re
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote, urlsplit

from torchstow.errors import UnsupportedError

PathLike = str | os.PathLike[str]

_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+._-]+)(::|://)")
# pathlib turns "s3://bucket" into "s3:/bucket", which would otherwise be taken for a local folder.
_FLATTENED_URL = re.compile(r"(s3a?|gcs|gs|hf|https?|memory|az|abfss?|sftp|ftp):/(?!/)")
_PACKAGES = {
    **dict.fromkeys(("s3", "s3a"), "s3fs"),
    **dict.fromkeys(("gs", "gcs"), "gcsfs"),
    **dict.fromkeys(("az", "abfs", "abfss"), "adlfs"),
    **dict.fromkeys(("http", "https"), "aiohttp requests"),
    "hf": "huggingface_hub",
}


@dataclass(frozen=True)
class Url:
    """A file or folder of an fsspec file system. Each object asks the server about it once."""

    fs: Any = field(compare=False)
    scheme: str
    path: str  # as the file system spells it

    @property
    def is_web(self) -> bool:
        return self.scheme in ("http", "https")

    def __str__(self) -> str:
        """The address without a password or a query, which may hold a token."""
        if not self.is_web:
            return f"{self.scheme}://{self.path.lstrip('/')}"
        parts = urlsplit(self.path)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

    @property
    def name(self) -> str:
        return posixpath.basename(str(self).rstrip("/"))

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    def _split(self) -> tuple[str, str]:
        """The path, and the query that a file's neighbours need too."""
        path, mark, query = self.path.partition("?") if self.is_web else (self.path, "", "")
        return path.rstrip("/"), mark + query

    @property
    def parent(self) -> "Url":
        path, query = self._split()
        return Url(self.fs, self.scheme, posixpath.dirname(path) + "/" * self.is_web + query)

    def __truediv__(self, name: str) -> "Url":
        path, query = self._split()
        return Url(self.fs, self.scheme, f"{path}/{quote(name) if self.is_web else name}{query}")

    def with_name(self, name: str) -> "Url":
        return self.parent / name

    def again(self) -> "Url":
        """The same address, with nothing remembered of it."""
        return Url(self.fs, self.scheme, self.path)

    @functools.cached_property
    def info(self) -> dict[str, Any] | None:
        """What the server says of it, or None if there is nothing."""
        if self.is_web and urlsplit(self.path).path.endswith("/"):
            return {"type": "directory"}
        if self.scheme != "hf":  # a repository's listing is costly, and one revision of it doesn't change
            self.fs.invalidate_cache(self.path)
        try:
            return self.fs.info(self.path)
        except FileNotFoundError as error:
            # fsspec reports every failed web request in this way, a refused connection too.
            status = getattr(error.__cause__, "status", 404 if error.__cause__ is None else None)
            if self.is_web and status not in (404, 410):
                cause = f"status {status}" if status else type(error.__cause__).__name__
                raise OSError(
                    f"{self} can't be reached ({cause}). Check the address and your access."
                ) from None
            return None

    def exists(self) -> bool:
        return self.info is not None

    def is_dir(self) -> bool:
        return self.info is not None and self.info["type"] == "directory"

    def is_file(self) -> bool:
        return self.exists() and not self.is_dir()

    def iterdir(self) -> Iterator["Url"]:
        """A folder's entries. A web server gives none: its pages are not reliable listings."""
        if self.is_web:
            return
        self.fs.invalidate_cache(self.path)
        for info in self.fs.ls(self.path, detail=True):
            entry = self / posixpath.basename(info["name"].rstrip("/"))
            vars(entry)["info"] = info
            yield entry

    def read_bytes(self) -> bytes:
        self.fs.invalidate_cache(self.path)
        return self.fs.cat_file(self.path)

    def unlink(self, missing_ok: bool = True) -> None:
        with suppress(FileNotFoundError):
            self.fs.rm_file(self.path)


Location = Path | Url


def locate(path: PathLike | Url) -> Location:
    """What a user's path or URL stands for. A URL is never taken for a local path."""
    if isinstance(path, Url):
        return path
    text = os.fspath(path)
    if _FLATTENED_URL.match(text):
        raise ValueError(f"{text!r} is a URL that pathlib has changed. Pass it as a string, with '://'.")
    if not (match := _URL.match(text)) or "://" not in text:
        return Path(text).expanduser()
    import fsspec

    scheme = match[1].lower()
    try:
        fs, inner = fsspec.core.url_to_fs(scheme + text[len(scheme) :])
    except ImportError as error:
        remedy = f"Run `pip install {_PACKAGES[scheme]}`." if scheme in _PACKAGES else f"{error}."
        raise UnsupportedError(f"{scheme}:// needs a package that is not installed. {remedy}") from error
    except ValueError as error:
        raise UnsupportedError(
            f"fsspec can't open this {scheme}:// address ({error}). Correct it."
        ) from error
    return Path(inner) if scheme in ("file", "local") else Url(fs, scheme, inner)


def names_in(folder: Location) -> list[str]:
    """The names in a folder, sorted; none if it doesn't exist."""
    try:
        return sorted(entry.name for entry in folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def resolved(location: Location) -> Location:
    """The same place under the name that all its links lead to."""
    return location if isinstance(location, Url) else Path(os.path.realpath(location))


def modified(location: Location) -> float:
    """When a file was last written, in seconds since 1970."""
    if isinstance(location, Url):
        return 0.0 if location.is_web else location.fs.modified(location.path).timestamp()
    return location.stat().st_mtime


def version_of(location: Location) -> Hashable:
    """A value that changes when the file is replaced; None if there is no file."""
    if isinstance(location, Url):
        if (info := location.info) is None:
            return None
        tags = (info.get(key) for key in ("ETag", "etag", "blob_id", "mtime", "created"))
        return info.get("size"), str(next(filter(None, tags), ""))
    try:
        status = location.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def written_over(file: Path, version: Any) -> bool:
    """Whether the very file that had this version has changed, rather than been replaced by a new one."""
    now: Any = version_of(file)
    return now is not None and now[0] == version[0] and now != version


def exists_now(location: Location) -> bool:
    """Ask again. A link counts even if it leads nowhere."""
    return location.again().exists() if isinstance(location, Url) else os.path.lexists(location)
