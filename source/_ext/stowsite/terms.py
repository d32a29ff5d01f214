"""Link a glossary term to its definition, where a page first uses it."""

import re

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.util.typing import ExtensionMetadata

from stowsite import blocks

# Only words that always have their technical sense here. For one such as "code" or "key", use :term:.
LINKED = [
    "storage",
    "view",
    "stride",
    "contiguous",
    "dtype",
    "bfloat16",
    "float16",
    "meta device",
    "meta tensor",
    "non-persistent buffer",
    "state dict",
    "tied weights",
    "embedding",
    "backbone",
    "token",
    "logits",
    "activation",
    "rotary frequencies",
    "eval mode",
    "tensor subclass",
    "pickle",
    "safe mode",
    "placeholder",
    "safetensors",
    "shard",
    "mmap",
    "page cache",
    "anonymous memory",
    "file-backed memory",
    "resident memory",
    "bus error",
    "atomic",
    "checksum",
    "zero point",
    "outlier",
    "Hadamard matrix",
    "calibration",
    "KL divergence",
    "nats",
    "kernel",
    "optimizer state",
    "scheduler",
    "autocast",
    "EMA",
    "LoRA",
    "rank",
    "process group",
    "DDP",
    "FSDP",
    "FSDP2",
    "DTensor",
    "eager",
    "AOTInductor",
    "ONNX",
    "GGUF",
    "ExecuTorch",
    "XNNPACK",
    "TorchScript",
    "torchao",
    "doctest",
]
_TERM = re.compile(rf"(?<!object )\b({'|'.join(sorted(LINKED, key=len, reverse=True))})s?\b(?![-'=])")


def link_terms(app: Sphinx, doctree: nodes.document) -> None:
    docname = app.env.current_document.docname
    if docname in ("glossary", "tutorials/index"):
        return
    linked = {
        xref["reftarget"] for xref in doctree.findall(addnodes.pending_xref) if xref["reftype"] == "term"
    }
    for text in list(doctree.findall(nodes.Text)):
        parent = text.parent.parent if type(text.parent) is nodes.emphasis else text.parent
        in_prose = isinstance(parent, nodes.paragraph)
        if not in_prose or any(blocks.enclosing(text, css) for css in ("lesson-header", "sd-card", "fold")):
            continue
        pieces: list[nodes.Node] = []
        done = 0
        for found in _TERM.finditer(text):
            if found[1] not in linked:
                linked.add(found[1])
                link = addnodes.pending_xref(
                    "",
                    nodes.inline("", found[0], classes=["xref", "std", "std-term"]),
                    refdomain="std",
                    reftype="term",
                    reftarget=found[1],
                    refdoc=docname,
                    refexplicit=True,
                    refwarn=True,
                )
                pieces += [nodes.Text(text[done : found.start()]), link]
                done = found.end()
        if pieces:
            text.parent.replace(text, [*pieces, nodes.Text(text[done:])])


def setup(app: Sphinx) -> ExtensionMetadata:
    app.connect("doctree-read", link_terms, priority=700)
    return {}
