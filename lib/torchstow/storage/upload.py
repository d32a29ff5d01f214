"""Put a local file at a URL. If that is interrupted, whatever was there before is still whole."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchstow.errors import UnsupportedError
from torchstow.storage.locations import Url, masking_errors

_PART = 16 << 20
_MOST_PARTS = 9000  # S3 allows 10,000
_IN_FLIGHT = 4
# On these, an object appears whole or not at all.
_OBJECT_STORES = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "hf")


def check_writable(url: Url) -> None:
    if url.is_web:
        raise UnsupportedError(
            f"{url} is on a web server, which can only be read. Save to a path or a bucket."
        )


def upload(file: Path, url: Url) -> None:
    with masking_errors():
        if url.scheme in ("s3", "s3a") and file.stat().st_size >= 2 * _PART:
            _upload_parts(file, url)
        elif url.scheme in _OBJECT_STORES:
            url.store.put_file(str(file), url.path)
        else:
            _upload_and_rename(file, url)
    url.drop_cached()


def _upload_parts(file: Path, url: Url) -> None:
    """S3 keeps the parts of an unfinished upload, and bills for them, until it is aborted. On Ctrl-C s3fs
    does not abort it, and on an error it does so while other parts are still arriving."""
    s3, size = url.store, file.stat().st_size
    bucket, key, _ = s3.split_path(url.path)
    step = max(_PART, size // _MOST_PARTS)
    names = {"Bucket": bucket, "Key": key}
    names["UploadId"] = s3.call_s3("create_multipart_upload", **names)["UploadId"]

    def send(start: int) -> dict[str, Any]:
        number = start // step + 1
        with open(file, "rb") as data:
            data.seek(start)
            answer = s3.call_s3("upload_part", PartNumber=number, Body=data.read(step), **names)
        return {"PartNumber": number, "ETag": answer["ETag"]}

    pool = ThreadPoolExecutor(_IN_FLIGHT)
    try:
        parts = list(pool.map(send, range(0, size, step)))
        s3.call_s3("complete_multipart_upload", MultipartUpload={"Parts": parts}, **names)
    except BaseException as error:
        try:
            pool.shutdown(cancel_futures=True)
            s3.call_s3("abort_multipart_upload", **names)
        except Exception:
            error.add_note(f"Parts of {url} may be left. `aws s3api list-multipart-uploads` shows them.")
        raise
    finally:
        pool.shutdown(wait=False)
        s3.invalidate_cache(url.path)


def _upload_and_rename(file: Path, url: Url) -> None:
    from fsspec import AbstractFileSystem

    store, hidden = url.store, url.with_name(f".{url.name}.{secrets.token_hex(4)}")
    try:
        store.makedirs(url.parent.path, exist_ok=True)
        store.put_file(str(file), hidden.path)
        if type(store).mv is not AbstractFileSystem.mv:
            store.mv(hidden.path, url.path)
            return
        # That default copies and deletes too, but takes brackets and stars in a name for a pattern.
        store.cp_file(hidden.path, url.path)
        hidden.unlink()
    except BaseException:
        with suppress(Exception):
            hidden.unlink()
        raise
