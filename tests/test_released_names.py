"""A program that was written against a release keeps working: its names, arguments and flags all remain.

To record a release, run: python tests/test_released_names.py > tests/golden/api-<commit>.json
"""

import importlib
import inspect
import json
from pathlib import Path

import pytest
import torch

from torchstow import cli, errors

RELEASES = sorted((Path(__file__).parent / "golden").glob("api-*.json"))
MODULES = {
    "torchstow.errors": [name for name in vars(errors) if name.endswith(("Error", "Warning", "listing"))],
    "torchstow.lab": None,
    "torchstow.lab.decode": None,
    "torchstow.quant.packing": None,
    "torchstow.quant.config": ["IntxConfig"],
    "torchstow.quant.stored": ["decode"],
    "torchstow.cli": ["main"],
    "torchstow": None,
}
# Defaults that were corrected: "cpu" moved a module off its accelerator.
CORRECTED = {("torchstow.load_model", "device")}


def parameters(value):
    try:
        found = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return None
    simple = (str, int, float, tuple, type(None), torch.dtype)
    return [
        [
            p.name,
            p.kind.name,
            None if p.default is p.empty else repr(p.default) if isinstance(p.default, simple) else "...",
        ]
        for p in found
    ]


def surface():
    names = {}
    for path, chosen in MODULES.items():
        module = importlib.import_module(path)
        own = [n for n, v in vars(module).items() if getattr(v, "__module__", None) == path and n[0] != "_"]
        for name in chosen or getattr(module, "__all__", own):
            names[f"{path}.{name}"] = parameters(value := getattr(module, name))
            for member in vars(value) if inspect.isclass(value) else ():
                if not member.startswith("_"):
                    names[f"{path}.{name}.{member}"] = parameters(getattr(value, member))
    (commands,) = (action for action in parser()._actions if isinstance(action.choices, dict))
    flags = {
        name: [flag for action in command._actions for flag in action.option_strings or [action.dest]]
        for name, command in commands.choices.items()
    }
    ops = {name: str(getattr(torch.ops.torchstow, name).default._schema) for name in ("linear", "embedding")}
    return {"names": names, "flags": flags, "ops": ops, "exits": {code.name: code.value for code in cli.Exit}}


def parser():
    return inspect.getmodule(cli.main).parser()


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_what_was_released_remains(release):
    then, now = json.loads(release.read_text()), surface()
    assert not then["names"].keys() - now["names"].keys()
    for name, old in then["names"].items():
        new = now["names"][name]
        if old is None:
            continue
        positional = [[p[0] for p in each if p[1].startswith("POSITIONAL")] for each in (old, new)]
        assert positional[1][: len(positional[0])] == positional[0], name
        assert all(p in new or (name, p[0]) in CORRECTED for p in old), name
        assert all(p[2] is not None or p[1].startswith("VAR") or p in old for p in new), name
    for command, flags in then["flags"].items():
        assert set(flags) <= set(now["flags"][command])
    assert then["ops"].items() <= now["ops"].items()
    assert then["exits"].items() <= now["exits"].items()


def test_the_first_release_is_among_them():
    assert (
        "torchstow.load_model" in json.loads((RELEASES[0].parent / "api-46870e0.json").read_text())["names"]
    )


if __name__ == "__main__":
    recorded = surface()
    names = ",\n".join(f"  {json.dumps(name)}: {json.dumps(p)}" for name, p in recorded.pop("names").items())
    print(f'{{"names": {{\n{names}\n}},\n{json.dumps(recorded)[1:]}')
