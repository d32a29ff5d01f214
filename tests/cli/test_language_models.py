"""From a model's folder to a GGUF file or a smaller folder, and on to a conversation."""

import io
import json
import shlex
from pathlib import Path

import pytest
import torch
import transformers

import torchstow as stow
from small_models import causal, tokenizer
from torchstow import IntxConfig, IntxTensor, cli
from torchstow.cli import chat
from torchstow.hf import whole_model
from torchstow.hf.text_file import read_text, text_batches

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::torchstow.TorchstowWarning")]
TEXT = "The cat sat on the mat in the caf\u00e9.\nIt is the tokens, and they will cost so much.\n"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    causal(max_position_embeddings=48, tie_word_embeddings=True).save_pretrained("model")
    tokenizer().save_pretrained("model")
    Path("text.txt").write_text(TEXT * 100, encoding="utf-8")
    capsys.readouterr()

    def call(line, typed=""):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed) if isinstance(typed, str) else typed)
        return cli.main(shlex.split(line)), *capsys.readouterr()

    return call


@pytest.fixture
def calibrations(monkeypatch):
    """The batches that each conversion would have calibrated on."""
    seen, quantize_ = [], whole_model.quantize_

    def only_round(model, recipe, calibration):
        seen.append(calibration)
        quantize_(model, recipe)

    monkeypatch.setattr(whole_model, "quantize_", only_round)
    monkeypatch.setattr(whole_model.gguf, "find_spec", lambda name: name != "llama_cpp" or None)
    return seen


def answers(run, model, typed="The cat\nso much\n", options="--temperature 0"):
    code, out, _ = run(f"chat {model} --max-new-tokens 5 --json {options}", typed)
    assert code == 0
    return json.loads(out)


def test_a_gguf_file_and_its_folder_hold_one_conversation(run):
    assert run("convert model m.gguf --bits 4 --calibration text.txt")[0] == 0
    assert run("convert model plain.gguf --bits 4 --no-calibration")[0] == 0
    assert stow.diff("m.gguf", "plain.gguf")
    assert run("convert m.gguf back")[0] == run("convert m.gguf back")[0] == 0
    messages = answers(run, "m.gguf")
    assert [message["role"] for message in messages] == ["user", "assistant"] * 2
    assert messages == answers(run, "back")
    assert run("convert back again.gguf")[0] == run("convert again.gguf again.gguf")[0] == 0
    assert not stow.diff("m.gguf", "again.gguf")


def test_a_float_gguf_file_can_be_quantized(run):
    assert run("convert model float.gguf")[0] == 0
    assert not stow.diff("model", "float.gguf")
    for source in ("model", "float.gguf"):
        assert run(f"convert {source} {source}-8 --bits 8")[0] == 0
    assert not stow.diff("model-8", "float.gguf-8")
    assert answers(run, "float.gguf") == answers(run, "model")


def test_what_a_conversion_calibrates_on(run, calibrations):
    Path("short.txt").write_text("The cat sat.")
    for options in ("4", "8", "4 --no-calibration", "4 --calibration text.txt", "4 --calibration short.txt"):
        assert run(f"convert model m.gguf --bits {options}")[0] == 0
    written, fine, declined, own, short = calibrations
    assert len(written) == len(own) == len(short) == 32
    assert fine is declined is None
    assert all(tokenizer().decode(batch[0]).strip("\ufffd") in TEXT * 4 for batch in own)
    assert tokenizer().decode(short[0][0]) == "The cat sat."


@pytest.mark.parametrize("target", ["small", "small.gguf"])
def test_a_size_is_met_and_its_cost_is_told(target, run):
    code, _, said = run(f"convert model {target} --size 70kB --calibration text.txt")
    assert code == 0
    assert "KL" in said
    assert 0.95 * 70_000 < stow.inspect(target).file_bytes <= 70_000
    assert answers(run, target)


def test_a_path_object_names_a_folder_too(run):
    stow.convert(Path("model"), Path("small/"), quantize=IntxConfig())
    assert isinstance(transformers.AutoModelForCausalLM.from_pretrained("small").lm_head.weight, IntxTensor)
    assert transformers.AutoTokenizer.from_pretrained("small").chat_template


@pytest.mark.parametrize(
    ("line", "code", "says"),
    [
        ("convert model m.gguf --bits 4 --rotate", 5, "no rotation"),
        ("convert model m.gguf --bits 4 --group-size 16", 5, "groups of a multiple of 32"),
        ("convert model m.gguf --bits 4 --zero-point", 5, "no zero points at 8 bits"),
        ("convert model m.gguf --bits 4 --layer nope=8", 2, "matches no weight"),
        ("convert model m.gguf --max-shard-size 1GB", 2, "one whole model"),
        ("convert model nowhere/m.gguf --bits 4", 6, "No such folder"),
        ("convert model nowhere/m.pt --size 1MB", 6, "No such folder"),
        ("convert model m.gguf --bits 4 --calibration nothing.txt", 6, "nothing.txt"),
        ("convert model m.gguf --bits 4 --calibration model/model.safetensors", 5, "plain text in UTF-8"),
        ("convert model m.gguf --calibration text.txt", 2, "the bits or a size"),
        ("convert model small --size 1MB --bits 4", 2, "either the size or the bits"),
        ("convert model/model.safetensors m.gguf", 5, "need its folder"),
        ("convert model/model.safetensors m.pt --size 1MB", 5, "torchstow.shrink_"),
        ("chat model/model.safetensors", 5, "need its folder"),
        ("chat model/typo", 6, "No such checkpoint"),
    ],
)
def test_refusals_come_before_the_model_is_loaded(line, code, says, run, monkeypatch):
    monkeypatch.setattr(whole_model.WholeModel, "model", None)
    before = set(Path().iterdir())
    found, _, said = run(line)
    assert (found, says in said) == (code, True), said
    assert set(Path().iterdir()) == before


@pytest.mark.parametrize(
    ("missing", "says"), [("chat_template.jinja", "no chat template"), ("tokenizer.json", "no tokenizer")]
)
def test_a_chat_says_what_the_folder_lacks(missing, says, run):
    Path("model", missing).unlink()
    assert says in run("chat model")[2]


def test_a_chat_samples_unless_it_is_told_not_to(run):
    first, again, other = (answers(run, "model", options=f"--seed {seed}") for seed in (1, 1, 2))
    assert first == again != other


def test_a_new_conversation_keeps_only_the_instruction(run):
    messages = answers(run, "model", "The cat\n\n/new\nso much\n", "--system 'It is'")
    assert [message["content"] for message in messages[:-1]] == ["It is", "so much"]


def test_in_a_terminal_a_chat_outlives_ctrl_c_and_a_long_message(run, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    def pieces(tokenizer, tokens):
        yield "a\x1b[2J\n\tb"
        raise KeyboardInterrupt

    monkeypatch.setattr("torchstow.llm.tokenizing.pieces", pieces)
    code, out, said = run("chat model", Terminal(f"one\n{TEXT.split()[0] * 99}\ntwo\n"))
    assert (code, out.count("a\\x1b[2J\n\tb\n")) == (0, 2)
    assert "/new forgets" in said
    assert run("chat model", "one\n")[0] == 130


def test_only_a_name_that_is_not_here_is_looked_for_on_the_hub(run):
    names = ["owner/name", "model/name", "name", "a/b/c", "./name", "owner/name.gguf", "hf://owner/name"]
    assert list(map(chat._source, names)) == ["hf://owner/name", *names[1:]]


def test_a_text_reads_the_same_however_it_was_saved(tmp_path):
    (path := tmp_path / "text.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_text(path) == TEXT.strip()
    for data in (TEXT.encode("utf-16"), TEXT.encode("cp1252"), "abc".encode("utf-16-le"), b" \n"):
        path.write_bytes(data)
        with pytest.raises(stow.UnsupportedError, match="plain text in UTF-8"):
            read_text(path)


def test_batches_come_from_all_over_a_long_text(monkeypatch):
    monkeypatch.setattr("torchstow.hf.text_file._PIECE", 100)
    own = tokenizer()
    first, *_, last = text_batches("cat " * 5000 + "mat " * 5000, own, 4, 8)
    assert first.shape == last.shape == torch.Size([1, 8])
    assert ("cat" in own.decode(first[0]), "mat" in own.decode(last[0])) == (True, True)
