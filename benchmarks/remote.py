"""Requests, bytes and memory for a 1 GiB checkpoint of 200 tensors in a bucket.

python -m benchmarks.remote

The bucket is moto's S3 server on loopback, so times would say nothing of a real one, and are not taken.
"""

import sys
from functools import partial
from typing import Any

import fsspec
import torch

import torchstow as stow
from benchmarks import results
from torchstow import lab


def connect(options: dict[str, Any]) -> None:
    fsspec.config.conf["s3"] = options
    fsspec.filesystem("s3").ls("bench")  # importing the client is not part of the job


def main() -> None:
    sys.path.append(str(results.ROOT / "tests"))
    from buckets import Bucket

    server = Bucket()
    options = {"endpoint_url": f"http://127.0.0.1:{server.server.port}", "key": "test", "secret": "test"}
    fsspec.config.conf["s3"] = options
    fsspec.filesystem("s3").mkdir("bench")
    state = {f"{i}.weight": torch.rand(1311, 1024) for i in range(200)}
    for suffix in (".pt", ".safetensors"):
        stow.save(state, source := f"s3://bench/model{suffix}")
        server.requests.clear()
        stow.inspect(source)
        sizes = [size for _, size in server.requests]
        usage = lab.probe(stow.convert, source, "s3://bench/copy.pt", setup=partial(connect, options))
        figures = {"Requests to inspect": f"{len(sizes)}", "MB to inspect": f"{sum(sizes) / 1e6:.2f}"}
        results.record("remote", {"Format": suffix, **figures, "MiB to convert": f"{usage.peak >> 20}"})


if __name__ == "__main__":
    main()
