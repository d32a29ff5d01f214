"""For a file that is no checkpoint: what it is, by its first bytes, and what to do instead."""

import re

from torchstow.errors import REFETCH, CheckpointError, DamagedFileError, UnsupportedError, truncated

_UNPACK = "Unpack it, and open the checkpoint inside."
_WEIGHTS = "Look for a .safetensors or .pt file of the same model."

_OTHERS: list[tuple[bytes, str]] = [
    (
        rb"version https://git-lfs",
        "a Git LFS pointer, not the weights that it points to. "
        "Run `git lfs pull`, or download the file itself.",
    ),
    (rb"(\.\./)*/?(\.git/)?annex/objects/", "a git-annex pointer. Run `git annex get` on it."),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|meta|script|\?xml|!--)",
        "a web page (HTML or XML), probably a login or error page that came in place of the download. "
        "Download it again from the direct link; on the Hub that has /resolve/, not /blob/.",
    ),
    (rb"\x1f\x8b", f"compressed with gzip. {_UNPACK}"),
    (rb"BZh\d", f"compressed with bzip2. {_UNPACK}"),
    (rb"\xfd7zXZ", f"compressed with xz. {_UNPACK}"),
    (rb"\x28\xb5\x2f\xfd", f"compressed with zstd. {_UNPACK}"),
    (rb"7z\xbc\xaf|Rar!", f"a 7z or RAR archive. {_UNPACK}"),
    (rb"GGUF|lmgg|tjgg", f"a GGUF or GGML model for llama.cpp, not a PyTorch checkpoint. {_WEIGHTS}"),
    (rb"\x89HDF", f"an HDF5 file, such as Keras writes, not a PyTorch checkpoint. {_WEIGHTS}"),
    (rb"\x93NUMPY", "a NumPy array, not a PyTorch checkpoint. Open it with numpy.load."),
    (rb"....ET\d\d", f"an ExecuTorch program, not a PyTorch checkpoint. {_WEIGHTS}"),
    (rb"....(TFL3|PTMF)", f"a flatbuffer for a mobile runtime, not a PyTorch checkpoint. {_WEIGHTS}"),
    (rb"\x08[\x01-\x14][\x12\x3a]", f"probably an ONNX model, not a PyTorch checkpoint. {_WEIGHTS}"),
    (
        rb"(sys_info\0.{248}ustar|\./\./@PaxHeader\0.{1009}sys_info\0)",
        "in the tar format that PyTorch used until early 2017, which Torchstow doesn't read. "
        "Look for a newer copy: torchvision has republished its weights.",
    ),
    (rb".{257}ustar", f"a tar archive. {_UNPACK}"),
    (
        rb"\x80[\x02-\x05]",
        "a plain pickle, not a PyTorch checkpoint, and opening it the usual way would run its code. "
        "Ask its author for a file from torch.save, or for safetensors.",
    ),
    (
        rb"([\x81-\x8f]|\xde..)[\xa1-\xbf\xd9]",
        f"msgpack, such as Flax (JAX) writes, not a PyTorch checkpoint. {_WEIGHTS}",
    ),
    (rb"\x04\0\0\0.\0\0\0\x03\0\0\0V 1", f"a Lua Torch7 file, not a PyTorch checkpoint. {_WEIGHTS}"),
]


def refusal(head: bytes, position: int) -> CheckpointError:
    """Say what a file is that begins with ``head``, which was read at ``position``."""
    if not head and position:
        return UnsupportedError("The open file is at its end, so it reads as empty. Call seek(0) first.")
    if not head:
        return DamagedFileError(f"The file is empty: a save or a download stopped at its start. {REFETCH}")
    if len(head) < 4 or (len(head) < 16 and not head.decode("latin-1").strip().isprintable()):
        return truncated(f"it has only {len(head)} bytes")
    for pattern, verdict in _OTHERS:
        if re.match(pattern, head, re.DOTALL):
            return UnsupportedError(f"The file is {verdict}")
    if not head.strip(b"\0"):
        return DamagedFileError(f"The file begins with zeros, as an incomplete download does. {REFETCH}")
    text = head[:80].decode(errors="replace")
    if "".join(text[:-3].split()).isprintable() and "\ufffd" not in text[:-3]:
        return UnsupportedError(f"The file is text, not a PyTorch checkpoint: it begins {text!r}. {REFETCH}")
    return UnsupportedError(
        f"The file is not a PyTorch or safetensors checkpoint, or its start is damaged: it begins "
        f"{head[:12]!r}. {REFETCH}"
    )
