"""The ``language-model`` directive: a real model that the page quantizes and runs.

The build fetches the model, cuts its vocabulary, and writes it beside the pages. The scripts in this folder
do the rest. They use no runtime: none rounds weights as Torchstow does, which is half of the work, and a
model this small needs only the product of a matrix and a vector.
"""

import base64
import hashlib
import json
import shutil
from pathlib import Path
from typing import Any

import torch
from docutils import nodes
from sphinx.application import Sphinx
from sphinx.errors import ExtensionError
from sphinx.util.docutils import SphinxDirective
from sphinx.util.typing import ExtensionMetadata
from torch import Tensor, nn

from stowsite import controls
from stowsite.environment import in_ci
from torchstow import lab
from torchstow.lab import panels
from torchstow.quantize import gptq

MODEL = "EleutherAI/pythia-31m"
#: Tokens are numbered as they were learnt, the commonest first. The rest would more than double the download.
VOCABULARY = 16384
PART_BYTES = 1 << 21
HERE = Path(__file__).parent
#: What the worker runs.
PROGRAM = (
    panels.FOLDER / "rounding.js",
    *(HERE / f"{name}.js" for name in ("tokenizer", "weights", "transformer", "worker")),
)
#: The size of each layer's inputs on this text decides how they are balanced before they are rotated.
CALIBRATION = (
    "A long time ago, a king had three daughters. The company reported higher sales in the last quarter, and "
    "its shares rose. To install the program, open a terminal and type the following command. "
    '"I think that we should go home now," said Mary.\n\nThe cells were washed twice, and then counted under '
    "a microscope. Paris is a large city in Europe, known for its art and its food. Who won the game in 1998?"
)


def load() -> tuple[Any, Any]:
    """The model, in float32, and its tokenizer, both cut to the first tokens."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer
    from transformers import AutoModelForCausalLM

    described = json.loads(Path(hf_hub_download(MODEL, "tokenizer.json")).read_text(encoding="utf-8"))
    tokens = {text: token for text, token in described["model"]["vocab"].items() if token < VOCABULARY}
    merges = [merge for merge in described["model"]["merges"] if merge.replace(" ", "") in tokens]
    described["model"] |= {"vocab": tokens, "merges": merges}
    described["added_tokens"] = []
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model.resize_token_embeddings(VOCABULARY)
    return model.requires_grad_(False), Tokenizer.from_str(json.dumps(described))


def input_scales(model: Any, tokenizer: Any) -> dict[Tensor, Tensor]:
    """For each matrix, the scales that the library would give its inputs before rotating them."""
    table = model.get_input_embeddings().weight
    scales = {table: gptq.input_scales(table, None)}

    def note(layer: Any, inputs: tuple[Tensor]) -> None:
        energy = nn.functional.normalize(inputs[0][0]).square().sum(0)  # or a few huge tokens would decide
        scales[layer.weight] = gptq.input_scales(layer.weight, energy)

    hooks = [each.register_forward_pre_hook(note) for each in model.modules() if isinstance(each, nn.Linear)]
    model(torch.tensor([tokenizer.encode(CALIBRATION).ids]))
    for hook in hooks:
        hook.remove()
    return scales


def _tokenizer_tables(tokenizer: Any) -> dict[str, Any]:
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    tokens, letters = tokenizer.get_vocab(), bytes_to_unicode()
    merges = json.loads(tokenizer.to_str())["model"]["merges"]
    return {
        "byteTokens": [tokens.get(letters[byte]) for byte in range(256)],  # UTF-8 never uses a few
        "merges": [[tokens[left], tokens[right], tokens[left + right]] for left, right in merges],
    }


def _settings(config: Any) -> dict[str, Any]:
    width = config.hidden_size // config.num_attention_heads
    return {
        "layers": config.num_hidden_layers,
        "heads": config.num_attention_heads,
        "headWidth": width,
        "rotaryWidth": int(width * config.rope_parameters["partial_rotary_factor"]),
        "rotaryBase": config.rope_parameters["rope_theta"],
        "epsilon": config.layer_norm_eps,
        "startToken": config.bos_token_id,
    }


def write(site: Path) -> dict[str, Any]:
    """Write the model's files into the site. Returns what the control needs to find them."""
    model, tokenizer = load()
    scales = input_scales(model, tokenizer)
    weights = {
        **dict(model.base_model.named_parameters()),
        "head.weight": model.get_output_embeddings().weight,
    }
    data = b"".join(weight.half().numpy().tobytes() for weight in weights.values())  # as it was published
    files: dict[str, Any] = {
        f"weights-{part}": base64.b64encode(data[start : start + PART_BYTES]).decode()
        for part, start in enumerate(range(0, len(data), PART_BYTES))
    }
    found = {"parts": len(files), "partBytes": PART_BYTES, "bytes": len(data)}
    files["model"] = {
        "program": "\n".join(path.read_text(encoding="utf-8") for path in PROGRAM),
        "config": _settings(model.config),
        "tokenizer": _tokenizer_tables(tokenizer),
        "tensors": [
            {
                "name": name,
                "shape": weight.shape,
                "inputScales": scales[weight].tolist() if weight in scales else None,
            }
            for name, weight in weights.items()
        ],
    }
    # The folder is named for its contents, so that a browser never mixes the files of two builds.
    digest = hashlib.sha256(data + json.dumps(files["model"]).encode()).hexdigest()[:8]
    folder = Path("_static", "language-model", digest)
    shutil.rmtree(site / folder.parent, ignore_errors=True)
    (site / folder).mkdir(parents=True)
    for name, contents in files.items():
        text = json.dumps(contents, separators=(",", ":"))
        (site / folder / f"{name}.js").write_text(
            f"document.currentScript.deliver({text});\n", encoding="utf-8"
        )
    return found | {"folder": folder.as_posix()}


class language_model(nodes.General, nodes.Element):
    """Where the control will stand."""


class LanguageModelDirective(SphinxDirective):
    def run(self) -> list[nodes.Node]:
        for path in PROGRAM:
            self.env.note_dependency(path)
        return [language_model()]


def _control(app: Sphinx) -> nodes.Node:
    try:
        lab.require(hub=MODEL)
    except lab.Unavailable as error:
        if in_ci():
            raise ExtensionError(f"The page's language model must be built in CI. {error}") from error
        return nodes.warning("", nodes.paragraph(text=f"This site was built without the model. {error}"))
    return controls.as_node(panels.Control("language_model", write(Path(app.outdir))))


def place_control(app: Sphinx, doctree: nodes.document, docname: str) -> None:
    for node in list(doctree.findall(language_model)):
        node.replace_self(_control(app))


def write_script(app: Sphinx) -> None:
    parts = (panels.FOLDER / "common.js", HERE / "page.js")
    controls.write_script(
        app, "language_model", "\n".join(part.read_text(encoding="utf-8") for part in parts)
    )


def setup(app: Sphinx) -> ExtensionMetadata:
    app.add_directive("language-model", LanguageModelDirective)
    app.connect("builder-inited", write_script)
    app.connect("doctree-resolved", place_control)
    return {}
