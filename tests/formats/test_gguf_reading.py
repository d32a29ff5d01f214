"""GGUF files, as the gguf package and llama.cpp write them, and as we do."""

import io
import struct

import gguf
import numpy as np
import pytest
import torch
import transformers

import torchstow as stow
import torchstow.hf
from gguf_models import VARIANTS, export
from packed_weights import as_block_type
from small_models import TOKENS, causal
from torchstow import IntxConfig, IntxTensor
from torchstow.formats.gguf import TYPES
from torchstow.importers import gguf as importer
from torchstow.quant import ggml, packing

Type = gguf.GGMLQuantizationType
DECODABLE = [kind.name for kind in TYPES.values() if kind.width > 1 and kind.name not in ("Q8_K", "Q1_0")]


def write(path, tensors, architecture="other", **options):
    """``tensors`` has an array, or a type's name and the bytes of its rows."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    writer.add_array("other.words", ["a", "bc"])
    for name, value in tensors.items():
        kind, data = value if isinstance(value, tuple) else (None, value)
        writer.add_tensor(name, data, raw_dtype=kind and Type[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def random_bytes(kind, *shape):
    size = gguf.quant_shape_to_byte_shape(shape, Type[kind])
    return kind, np.random.default_rng(0).integers(256, size=size, dtype=np.uint8)


def floats(weight):
    return weight.dequantize() if isinstance(weight, IntxTensor) else weight


def logits(model):
    return model.eval()(TOKENS).logits.detach().float()


def test_our_table_of_types_is_the_packages():
    for number, kind in TYPES.items():
        assert (Type(number).name, *gguf.GGML_QUANT_SIZES[Type(number)]) == kind


@pytest.mark.parametrize("kind", DECODABLE)
def test_each_type_has_the_values_that_the_package_decodes(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "SLICE", 16 * 256)  # so that a matrix has several bands
    shapes = {"matrix": (37, 256), "stack": (2, 19, 512), "vector": (1024,)}
    tensors = {name: random_bytes(kind, *shape) for name, shape in shapes.items()}
    loaded = stow.load(path := write(tmp_path / "m.gguf", tensors))
    dequantized = stow.load(stow.convert(path, tmp_path / "floats.pt", dequantize=True))
    for name, (_, data) in tensors.items():
        with np.errstate(all="ignore"):
            expected = torch.from_numpy(gguf.dequantize(data, Type[kind]))
        finite = expected.isfinite()
        assert finite.float().mean() > 0.5
        assert torch.equal(floats(loaded[name])[finite], expected[finite])
        assert torch.equal(dequantized[name][finite], expected[finite])
    assert isinstance(loaded["stack"], IntxTensor) == (kind in ggml.TYPES)
    report = stow.inspect(path)
    assert [(info.shape, info.quantization.split(":")[0]) for info in report.tensors] == [
        (shape, kind) for shape in shapes.values()
    ]
    assert sum(report.dtypes.values()) == sum(data.nbytes for _, data in tensors.values())


def test_plain_tensors_come_as_they_are_and_every_verb_takes_the_file(tmp_path):
    tensors = {
        str(dtype): np.arange(6).reshape(2, 3).astype(dtype) for dtype in ("f2", "f4", "f8", "i1", "i8")
    }
    path = write(tmp_path / "m.gguf", tensors | {"q": ("Q8_0", gguf.quantize(np.ones((2, 32)), Type.Q8_0))})
    for source in (path, tmp_path, io.BytesIO(path.read_bytes())):
        loaded = stow.load(source, mmap=source is path)
        torch.testing.assert_close({k: loaded[k].numpy() for k in tensors}, tensors, rtol=0, atol=0)
    assert stow.verify(path).status == "unverifiable"
    assert "keep their names" in stow.inspect(path).notes[0]
    assert not stow.diff(path, stow.convert(path, tmp_path / "m.safetensors"))
    with pytest.raises(stow.UnsupportedError, match=r"can't make a transformers model.*\.safetensors"):
        stow.convert(path, tmp_path / "folder")
    assert not (tmp_path / "folder").exists()


@pytest.mark.parametrize(("number", "name"), [(Type.Q8_K, "Q8_K"), (200, "number 200")])
def test_an_unknown_type_is_listed_and_refused_by_name(number, name, tmp_path):
    path = write(tmp_path / "m.gguf", {"odd": random_bytes("Q8_K", 2, 256), "last": np.ones(3, "f4")})
    sizes = struct.pack("<QQ", 256, 2)
    path.write_bytes(path.read_bytes().replace(sizes + bytes([Type.Q8_K]), sizes + bytes([number])))
    assert name in repr(stow.inspect(path))
    for verb in (stow.load, lambda path: stow.convert(path, tmp_path / "m.pt")):
        with pytest.raises(stow.UnsupportedError, match=f"'odd' has the GGML type {name}"):
            verb(path)


def test_only_types_that_we_do_not_hold_need_the_package(tmp_path, monkeypatch):
    monkeypatch.setattr(importer, "find_spec", lambda name: None)
    assert stow.load(write(tmp_path / "a.gguf", {"w": random_bytes("Q6_K", 2, 256)}))["w"].config.bits == 6
    with pytest.raises(stow.UnsupportedError, match=r"'Q4_K' needs the gguf package"):
        stow.load(write(tmp_path / "b.gguf", {"w": random_bytes("Q4_K", 2, 256)}))


def test_any_part_of_a_split_file_opens_the_whole(tmp_path):
    tensors = {name: np.full((2, 3), value, "f4") for value, name in enumerate("abcde")}
    write(tmp_path / "m.gguf", tensors, split_max_tensors=2)
    parts = sorted(tmp_path.iterdir())
    for source in (*parts, tmp_path):
        assert [(k, int(v[0, 0])) for k, v in stow.load(source).items()] == [
            (k, n) for n, k in enumerate("abcde")
        ]
    assert stow.inspect(parts[0]).files == 3
    with pytest.raises(stow.UnsupportedError, match="one of 3 parts"):
        stow.load(io.BytesIO(parts[0].read_bytes()))
    parts[2].write_bytes(parts[1].read_bytes())
    with pytest.raises(stow.DamagedFileError, match=r"00003-of-00003.gguf: .*different places"):
        stow.load(parts[0])
    parts[2].unlink()
    with pytest.raises(stow.UnsupportedError, match=r"'m-00003-of-00003.gguf' is missing"):
        stow.load(parts[0])


def string(text):
    return struct.pack("<Q", len(text)) + text


def tensor(name=b"w", sizes=(32,), kind=0, offset=0):
    return string(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, kind, offset)


def file(settings=(), tensors=(), version=3, counts=None, padding=400):
    head = struct.pack("<4sIQQ", b"GGUF", version, *(counts or (len(tensors), len(settings))))
    return b"".join([head, *settings, *tensors, bytes(padding)])


def array(kind, count):
    return string(b"key") + struct.pack("<IIQ", 9, kind, count)


BAD = {
    "has version 1": file(version=1),
    "big-endian": file(version=3 << 24),
    "truncated: it has 424": file(counts=(1 << 60, 0)),
    "settings and tensors is 200,000": file(counts=(0, 200_000), padding=3 << 20),
    "truncated: it has 432": file([struct.pack("<Q", 1 << 62)]),
    "truncated: it has 451": file([array(8, 1 << 40)]),
    "values in its settings is 5,000,000": file([array(0, 5_000_000)], padding=5_000_000),
    "has the type 9": file([array(9, 1)]),
    "no power of two": file([string(b"general.alignment") + struct.pack("<II", 4, 0)]),
    "5 dimensions": file(tensors=[tensor(sizes=(1,) * 5)]),
    "impossible shape": file(tensors=[tensor(sizes=(1 << 40, 1 << 40))]),
    "not whole blocks of Q4_0": file(tensors=[tensor(sizes=(33,), kind=2)]),
    "same name": file(tensors=[tensor(), tensor(offset=128)]),
    "doesn't begin where": file(tensors=[tensor(), tensor(b"v", offset=64)]),
    "truncated: it has 457": file(tensors=[tensor(sizes=(1000,))]),
}


@pytest.mark.parametrize("message", BAD)
def test_a_damaged_or_oversized_header_is_refused(message):
    with pytest.raises(stow.CheckpointError, match=message):
        stow.inspect(io.BytesIO(BAD[message]))


def test_a_file_without_tensors_is_empty():
    assert stow.load(io.BytesIO(file())) == {}


@pytest.mark.slow
@pytest.mark.parametrize(("family", "settings"), VARIANTS.values(), ids=VARIANTS)
def test_each_family_comes_back_as_a_folder_with_the_codes_that_we_wrote(family, settings, tmp_path):
    model = causal(family, **settings)
    stow.quantize_(model, IntxConfig(5))
    path = export(model, tmp_path).path
    own, loaded = dict(model.named_parameters()), stow.load(path)
    assert loaded.keys() == own.keys()
    for key, weight in own.items():
        if isinstance(weight, IntxTensor):
            assert torch.equal(loaded[key].codes, weight.codes), key
        torch.testing.assert_close(floats(loaded[key]), floats(weight.detach()), rtol=0, atol=2e-7)
    folder = stow.convert(path, tmp_path / "back").parent
    back = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert isinstance(back.model.embed_tokens.weight, IntxTensor)
    stow.dequantize_(back), stow.dequantize_(model)  # or a last bit could tip an activation's rounding
    torch.testing.assert_close(logits(back), logits(model), rtol=0, atol=1e-4)


@pytest.mark.slow
def test_every_block_type_that_we_write_comes_back(tmp_path):
    model = causal(hidden_size=256, intermediate_size=256)
    layers = [module for module in model.model.layers[0].modules() if isinstance(module, torch.nn.Linear)]
    for layer, kind in zip(layers, ggml.TYPES.values(), strict=True):
        layer.weight = torch.nn.Parameter(as_block_type(layer.weight, kind), requires_grad=False)
    stow.save(model, tmp_path / "own.pt")
    assert not stow.diff(tmp_path / "own.pt", export(model, tmp_path).path)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_model_runs_though_the_file_keeps_its_norms_in_float32(dtype, tmp_path):
    with pytest.warns(stow.PrecisionWarning):
        stow.to_dtype(model := causal(), dtype)
    path = export(model, tmp_path).path
    assert stow.load(path)["model.norm.weight"].dtype == torch.float32
    assert torch.equal(logits(stow.load_model(causal, path)), logits(model))


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["tied Llama", "Qwen3Moe"])
def test_a_file_that_llama_cpp_quantized_gives_its_logits(variant, tmp_path):
    import llama_cpp

    family, settings = VARIANTS[variant]
    settings = settings | {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.03}
    source, path = export(causal(family, **settings), tmp_path).path, tmp_path / "k.gguf"
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype, options.nthread = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M, 1
    assert llama_cpp.llama_model_quantize(bytes(source), bytes(path), options) == 0
    assert "Q4_K" in stow.inspect(path).dtypes
    llama = llama_cpp.Llama(str(path), n_ctx=16, n_threads=1, logits_all=True, verbose=False)
    llama.eval(TOKENS[0].tolist())
    theirs = torch.tensor(llama.scores[: TOKENS.shape[1]])
    ours = logits(stow.load_model(lambda: causal(family, **settings), path))[0]
    unquantized = logits(causal(family, **settings))[0]
    assert (ours - theirs).norm() < (unquantized - theirs).norm() / 4  # llama.cpp rounds its activations
