"""Where a file is: a local :class:`~pathlib.Path`, or a :class:`Url` that answers the same questions."""

import functools
import os
import posixpath
import re
import traceback
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote

from torchstow.errors import CheckpointError, UnsupportedError
from torchstow.text import masked

PathLike = str | os.PathLike[str]

_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+._-]+)(::|://)")
# pathlib turns "s3://bucket" into "s3:/bucket", which would otherwise be taken for a local folder.
_FLATTENED_URL = re.compile(r"(\w+::)*(s3a?|gcs|gs|hf|https?|memory|az|abfss?|sftp|ftp):[/\\](?![/\\])")
# In a chain, caches come first and name no file. "zip://a.pt::s3://bucket/all.zip" names "a.pt".
_CHAIN = re.compile(
    r"(?P<head>(?:\w+(?:cache://)?::)*(?P<scheme>[^:/]+)://)(?P<path>(?:\[[^]/]*]|.)*?)(?P<rest>::.*)?", re.S
)
_PACKAGES = {
    **dict.fromkeys(("s3", "s3a"), "s3fs"),
    **dict.fromkeys(("gs", "gcs"), "gcsfs"),
    **dict.fromkeys(("az", "abfs", "abfss"), "adlfs"),
    **dict.fromkeys(("http", "https"), "aiohttp requests"),
    "hf": "huggingface_hub",
}


@dataclass(frozen=True, repr=False)
class Url:
    """A file or folder of an fsspec file system. Each object asks the server about it once.

    ``address`` opens it again, and may hold a password or a token. ``str`` and ``repr`` mask those.
    """

    address: str
    path: str  # as the file system spells it, which is often without the host
    fs: Any = field(compare=False)

    def __str__(self) -> str:
        return masked(self.address)

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"

    @functools.cached_property
    def _chain(self) -> re.Match[str]:
        chain = _CHAIN.fullmatch(self.address)
        assert chain
        return chain

    @property
    def scheme(self) -> str:
        """The protocol that has the file, behind any caches."""
        return self._chain["scheme"]

    @property
    def is_web(self) -> bool:
        return self.scheme in ("http", "https")

    @property
    def store(self) -> Any:
        """The file system behind any caches, which knows what is there now."""
        from fsspec.implementations.cached import CachingFileSystem

        fs = self.fs
        while isinstance(fs, CachingFileSystem):
            fs = fs.fs
        return fs

    def _split(self, path: str) -> tuple[str, str]:
        """A path, and the query that a file's neighbours need too."""
        path, mark, query = path.partition("?") if self.is_web else (path, "", "")
        return path.rstrip("/"), mark + query

    @property
    def name(self) -> str:
        return posixpath.basename(self._split(masked(self.path) if self.is_web else self.path)[0])

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    def _step(self, name: str | None) -> "Url":
        """Down to an entry, or with None up to the folder."""

        def moved(spelling: str) -> str:
            path, query = self._split(spelling)
            if name is None:
                return posixpath.dirname(path) + "/" * self.is_web + query
            return f"{path}{'/' * bool(spelling)}{quote(name) if self.is_web else name}{query}"

        address = self._chain["head"] + moved(self._chain["path"]) + (self._chain["rest"] or "")
        return Url(address, moved(self.path), self.fs)

    @property
    def parent(self) -> "Url":
        return self._step(None)

    def __truediv__(self, name: str) -> "Url":
        return self._step(name)

    def with_name(self, name: str) -> "Url":
        return self.parent / name

    def again(self) -> "Url":
        """The same address, with nothing remembered of it."""
        return Url(self.address, self.path, self.fs)

    @functools.cached_property
    def info(self) -> dict[str, Any] | None:
        """What the server says of it, or None if there is nothing."""
        if self.is_web and self.path.partition("?")[0].endswith("/"):
            return {"type": "directory"}
        if self.scheme != "hf":  # a repository's listing is costly, and one revision of it doesn't change
            self.store.invalidate_cache(self.path)
        with masking_errors():
            try:
                # With a slash, S3 would answer with the empty object that marks a folder made in its console.
                return self.store.info(self.path if self.is_web else self.path.rstrip("/") or self.path)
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
        self.store.invalidate_cache(self.path)
        with masking_errors():
            listed = self.store.ls(self.path, detail=True)
        for info in listed:
            if info["name"].strip("/") != self.path.strip("/"):  # or it is the folder's own marker
                entry = self / posixpath.basename(info["name"].rstrip("/"))
                vars(entry)["info"] = info
                yield entry

    def read_bytes(self) -> bytes:
        self.store.invalidate_cache(self.path)
        with masking_errors():
            return self.store.cat_file(self.path)

    def unlink(self, missing_ok: bool = True) -> None:
        with suppress(FileNotFoundError), masking_errors():
            self.store.rm_file(self.path)
        self.drop_cached()

    def drop_cached(self) -> None:
        """Forget the local copy that a chain such as ``simplecache::`` keeps."""
        fs = self.fs
        while fs is not self.store:
            fs.pop_from_cache(self.path)
            Path(fs.storage[-1], fs.hash_name(self.path)).unlink(missing_ok=True)  # simplecache lists none
            fs = fs.fs


Location = Path | Url


@contextmanager
def masking_errors() -> Iterator[None]:
    """Around a call to a file system, whose errors often quote the whole address."""
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        if masked(shown := "".join(traceback.format_exception(error, limit=0))) == shown:
            raise
        kind = next(
            (each for each in (FileNotFoundError, PermissionError) if isinstance(error, each)), OSError
        )
        raise kind(masked(f"{type(error).__name__}: {error}")) from None


def locate(path: PathLike | Url) -> Location:
    """What a user's path or URL stands for. A URL is never taken for a local path."""
    if isinstance(path, Url):
        return path
    text = os.fspath(path)
    if _FLATTENED_URL.match(text):
        raise ValueError(
            f"{masked(text)!r} is a URL that pathlib has changed. Pass it as a string, with '://'."
        )
    if not (match := _URL.match(text)) or "://" not in text:
        return Path(text).expanduser()
    import fsspec

    address = match[1].lower() + text[len(match[1]) :]
    if not (chain := _CHAIN.fullmatch(address)):
        raise UnsupportedError(
            f"{address} is not an address. It should begin with a protocol, such as s3://."
        )
    scheme = chain["scheme"]
    with masking_errors():
        try:
            fs, inner = fsspec.core.url_to_fs(address)
        except ImportError as error:
            remedy = f"Run `pip install {_PACKAGES[scheme]}`." if scheme in _PACKAGES else f"{error}."
            raise UnsupportedError(f"{scheme}:// needs a package that is not installed. {remedy}") from error
        except ValueError as error:
            # The complaint may quote a piece of a password, where no pattern would find it.
            cause = error if masked(address) == address else "is its password percent-encoded?"
            raise UnsupportedError(
                f"fsspec can't open this {scheme}:// address ({cause}). Correct it."
            ) from None
    return Path(inner) if scheme in ("file", "local") else Url(address, inner, fs)


def as_argument(location: Location) -> Path | str:
    """What to return to a user, who may open it again. Unlike ``str``, it keeps a URL's credentials."""
    return location.address if isinstance(location, Url) else location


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
        return 0.0 if location.is_web else location.store.modified(location.path).timestamp()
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
