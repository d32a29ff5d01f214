"""Reading a file at a URL, in ranges that are merged and fetched ahead."""

import bisect
import errno
from collections import OrderedDict
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO

from torchstow.errors import MissingFileError, truncated
from torchstow.storage.locations import Location, Url, masking_errors, version_of
from torchstow.storage.source import LocalSource, Range, Source

_PIECE = 8 << 20  # the most that one request asks for
_GAP = 256 << 10  # a smaller gap between two ranges is fetched too, which is quicker than another request
_LEAST = 128 << 10  # headers are read a few bytes at a time, so a request fetches at least this
_AHEAD = 4  # requests in flight
_KEPT = 2 * _AHEAD  # pieces in memory


def merged(ranges: Iterable[Range]) -> list[Range]:
    """The requests that fetch these ranges, in the order in which they are first needed.

    >>> merged([(9_000_000, 10), (0, 100), (100, 50)])
    [(9000000, 10), (0, 150)]
    """
    pieces: list[list[int]] = []  # when it is first needed, its start and its end
    for turn, (start, count) in sorted(enumerate(ranges), key=lambda item: item[1]):
        end = start + count
        if pieces and start - pieces[-1][2] <= _GAP and start < pieces[-1][1] + _PIECE:
            last = pieces[-1]
            last[0], last[2] = min(last[0], turn), max(last[2], min(end, last[1] + _PIECE))
        if pieces:
            start = max(start, pieces[-1][2])
        pieces += [[turn, at, min(at + _PIECE, end)] for at in range(start, end, _PIECE)]
    return [(start, end - start) for _, start, end in sorted(pieces)]


class RemoteSource(Source):
    """A file at a URL. Only a few pieces of it are in memory at once."""

    remote = True
    location: Url

    def __init__(self, url: Url) -> None:
        self.name, self.location, self.version = str(url), url, version_of(url)
        if url.info is None:
            raise MissingFileError(errno.ENOENT, "No such checkpoint", self.name)
        self._pool = ThreadPoolExecutor(_AHEAD)
        self._pieces: OrderedDict[Range, Future[bytes]] = OrderedDict()  # the last used comes last
        self._plan: list[Range] = []  # in the order of use
        self._turns: list[tuple[Range, int]] = []  # the same by offset, each with its place in the plan
        self._whole: bytes | None = None  # from a server that can't give ranges
        self._requests = 0
        if (size := url.info.get("size")) is None:
            self._whole = url.read_bytes()
            size = len(self._whole)
        self.size = size

    def expect(self, ranges: Iterable[Range]) -> None:
        self._plan = merged((start, min(count, self.size - start)) for start, count in ranges)
        self._turns = sorted((piece, turn) for turn, piece in enumerate(self._plan))

    def _fetch(self, start: int, count: int) -> bytes:
        if self._whole is None:
            try:
                with masking_errors():
                    data = self.location.fs.cat_file(self.location.path, start=start, end=start + count)
            except FileNotFoundError:
                raise self.replaced() from None
            if len(data) == count:
                return data
            if len(data) != self.size:
                self.confirm_unchanged()
                raise truncated(f"the server sent {len(data):,} bytes where {count:,} were asked for")
            self._whole = data
        return self._whole[start : start + count]

    def _request(self, piece: Range) -> Future[bytes]:
        if piece not in self._pieces:
            self._pieces[piece] = self._pool.submit(self._fetch, *piece)
            self._requests += 1
        self._pieces.move_to_end(piece)
        while len(self._pieces) > _KEPT:
            self._pieces.popitem(last=False)[1].cancel()
        return self._pieces[piece]

    def _piece_at(self, offset: int, count: int) -> tuple[int, bytes]:
        """A piece that holds the byte at ``offset``, and where that piece starts."""
        at = bisect.bisect_right(self._turns, offset, key=lambda entry: entry[0][0]) - 1
        if at >= 0 and offset < sum(self._turns[at][0]):
            turn = self._turns[at][1]
            pieces = self._plan[turn : turn + _AHEAD]
        elif held := [piece for piece in self._pieces if piece[0] <= offset < sum(piece)]:
            pieces = held[:1]
        else:
            end = min(self.size, offset + min(max(count, _LEAST), _AHEAD * _PIECE))
            pieces = merged([(offset, end - offset)])
        first, *_ = [self._request(piece) for piece in pieces]
        return pieces[0][0], first.result()

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self.require(offset, len(buffer))
        while buffer:
            start, data = self._piece_at(offset, len(buffer))
            part = memoryview(data)[offset - start : offset - start + len(buffer)]
            buffer[: len(part)] = part
            buffer, offset = buffer[len(part) :], offset + len(part)
        if self._plan and offset >= sum(self._plan[-1]) > offset - _GAP and self._requests > _KEPT:
            self._pieces.clear()  # the plan is done; in a set of files, the next needs the memory

    def confirm_unchanged(self) -> None:
        if self._requests > 1 and version_of(self.location.again()) != self.version:
            raise self.replaced()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._pieces.clear()
        self._whole = None


def open_source(file: Location | IO[bytes]) -> Source:
    return RemoteSource(file) if isinstance(file, Url) else LocalSource(file)
