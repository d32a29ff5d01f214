"""torchao's checkpoints, loaded without it. Only the tests marked torch_bound import it, to write them."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn

import torchstow as stow
from packed_weights import RoundingPerToken
from torchstow.lab.model import Transformer, tiny_transformer, tokens

OLD = Path(__file__).parents[1] / "golden" / "torchao-0.13-intx.pt"


def old_model():
    return nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 64))


def test_a_file_from_torchao_0_13_gives_the_outputs_it_recorded():
    saved = stow.load(OLD)
    model = stow.load_model(old_model, OLD)
    assert model[0].weight.config == stow.IntxConfig(4, 32, scale_dtype=torch.float32)
    assert model[0].weight.nbytes == 256 * 256 // 2 + 256 * 8 * 4
    with RoundingPerToken():
        torch.testing.assert_close(model(saved["x"]), saved["y"], rtol=1e-5, atol=1e-5)


def test_a_folders_config_names_us_once_its_weights_are_ours(tmp_path):
    (source := tmp_path / "theirs").mkdir()
    shutil.copy(OLD, source / "pytorch_model.bin")
    (source / "config.json").write_text(json.dumps({"quantization_config": {"quant_method": "torchao"}}))
    stow.convert(source, tmp_path / "ours")
    stow.convert(source, tmp_path / "floats", dequantize=True)
    ours, floats = (json.loads((tmp_path / name / "config.json").read_text()) for name in ("ours", "floats"))
    assert (ours["quantization_config"]["quant_method"], floats) == ("torchstow", {})


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_convert_packs_it_for_good(tmp_path, suffix):
    path = stow.convert(OLD, tmp_path / f"new{suffix}")
    assert path.stat().st_size < 0.65 * OLD.stat().st_size
    assert b"torchao" not in path.read_bytes()
    assert torch.equal(stow.load(path)["sd"]["0.weight"].codes, stow.load(OLD)["sd"]["0.weight"].codes)


def test_inspect_shows_it_as_quantized():
    report = stow.inspect(OLD)
    assert "4-bit, group 32" in str(report)
    assert not report.foreign


def test_damage_is_found_as_the_codes_are_packed(tmp_path):
    data = bytearray(OLD.read_bytes())
    data[20_000] ^= 1
    (tmp_path / "bad.pt").write_bytes(data)
    with pytest.raises(stow.DamagedFileError, match=r"sd\.0\.weight"):
        stow.load(tmp_path / "bad.pt")


@pytest.mark.slow
def test_torchao_is_not_imported():
    code = f"import sys, torchstow; torchstow.load({str(OLD)!r}); sys.exit('torchao' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def flattened(path, drop=None, kind="IntxUnpackedToInt8Tensor", **changes):
    """A 16 by 64 weight in torchao's safetensors form, with some of its fields changed."""
    tensors = {
        "qdata": torch.ones(16, 64, dtype=torch.int8),
        "scale": torch.ones(16, 2),
        "zero_point": torch.zeros(16, 2, dtype=torch.int8),
    }
    fields = {
        "target_dtype": {"_type": "torch.dtype", "_data": "int4"},
        "block_size": [1, 32],
        "dtype": {"_type": "torch.dtype", "_data": "float32"},
        "activation_quantization": {"_type": "Enum", "_data": "INT8_ASYM_PER_TOKEN"},
    }
    for name, value in changes.items():
        (tensors if name in tensors else fields)[name] = value
    entry = json.dumps({"_type": kind, "_data": fields, "_tensor_data_names": list(tensors)})
    parts = {f"fc._weight_{name}": part for name, part in tensors.items() if name != drop}
    save_file(parts, path / "flat.safetensors", {"fc.weight": entry, "tensor_names": '["fc.weight"]'})
    return path / "flat.safetensors"


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"kind": "Float8Tensor"}, stow.UnsupportedError, r"'Float8Tensor' \('fc.weight'\)"),
        ({"zero_point": torch.full((16, 2), 0.5)}, stow.UnsupportedError, "not whole numbers"),
        ({"activation_quantization": "int4"}, stow.UnsupportedError, "activation quantization 'int4'"),
        ({"drop": "scale"}, stow.UnsupportedError, "lacks 'fc._weight_scale'"),
        ({"qdata": torch.full((16, 64), 8, dtype=torch.int8)}, stow.DamagedFileError, "fit in 4 bits"),
        ({"block_size": [1, 16]}, stow.DamagedFileError, "do not fit its codes"),
        ({"block_size": [1, 0]}, stow.DamagedFileError, "malformed"),
        ({"block_size": None}, stow.DamagedFileError, "malformed"),
        ({"target_dtype": {"_type": "torch.dtype", "_data": "load"}}, stow.DamagedFileError, "malformed"),
        ({"dtype": [1]}, stow.DamagedFileError, "malformed"),
    ],
)
def test_what_is_wrong_with_a_flattened_weight_is_named(tmp_path, changes, error, message):
    with pytest.raises(error, match=message):
        stow.load(flattened(tmp_path, **changes))


def test_a_refused_file_can_still_be_inspected(tmp_path):
    assert "Float8Tensor" in str(stow.inspect(flattened(tmp_path, kind="Float8Tensor")))


def test_whole_float_zero_points_and_blocks_of_several_rows_are_exact(tmp_path):
    path = flattened(
        tmp_path, block_size=[16, 64], scale=torch.ones(1, 1), zero_point=torch.full((1, 1), -2.0)
    )
    assert torch.equal(stow.load(path)["fc.weight"].dequantize(), torch.full((16, 64), 3.0))


@pytest.mark.torch_bound
class TestAgainstTorchao:
    @pytest.fixture
    def ao(self):
        import torchao.quantization

        return torchao.quantization

    @pytest.fixture(params=["pt", "safetensors", "shards"])
    def write(self, request, tmp_path):
        from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

        def write(state):
            if request.param == "pt":
                torch.save(state, tmp_path / "model.pt")
                return tmp_path / "model.pt"
            tensors, metadata = flatten_tensor_state_dict(state)
            if request.param == "safetensors":
                save_file(tensors, tmp_path / "model.safetensors", metadata)
                return tmp_path
            homes = {key: f"part-{i % 2}.safetensors" for i, key in enumerate(tensors)}  # splits each weight
            for name in set(homes.values()):
                save_file({k: v for k, v in tensors.items() if homes[k] == name}, tmp_path / name, metadata)
            (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
            return tmp_path

        return write

    @staticmethod
    def layer(ao, bits=4, group=32, asymmetric=False, dtype=torch.float32):
        model = nn.Sequential(nn.Linear(96, 21, dtype=dtype))
        config = ao.Int8DynamicActivationIntxWeightConfig(
            weight_dtype=getattr(torch, f"int{bits}"),
            weight_granularity=ao.PerGroup(group) if group else ao.PerAxis(0),
            weight_mapping_type=ao.MappingType.ASYMMETRIC if asymmetric else ao.MappingType.SYMMETRIC,
        )
        ao.quantize_(model, config)
        return model

    @pytest.mark.parametrize(
        ("bits", "group", "asymmetric"),
        [
            *((bits, 32, False) for bits in range(1, 9)),
            *((bits, 16, True) for bits in (1, 3, 4)),
            (4, None, False),
            (8, None, True),
        ],
    )
    def test_same_codes_scales_and_outputs(self, ao, write, bits, group, asymmetric):
        theirs = self.layer(ao, bits, group, asymmetric)
        ours = stow.load_model(lambda: nn.Sequential(nn.Linear(96, 21)), write(theirs.state_dict()))
        weight, original = ours[0].weight, theirs[0].weight
        codes, scales, zeros = weight.unpack()
        assert (weight.config.bits, weight.config.group_size) == (bits, group)
        assert torch.equal(codes, original.qdata)
        assert torch.equal(scales, original.scale)
        assert (zeros is not None) == (bits == 1 or bool(original.zero_point.any()))
        assert zeros is None or torch.equal(zeros, original.zero_point)
        x = torch.randn(5, 96)
        with RoundingPerToken():
            torch.testing.assert_close(ours(x), theirs(x), rtol=1e-5, atol=1e-5)
        assert (ours(x) - theirs(x)).norm() < 0.02 * theirs(x).norm()

    @pytest.mark.parametrize(
        ("dtype", "scale_dtype"), [(torch.bfloat16, torch.bfloat16), (torch.float16, torch.float32)]
    )
    def test_half_precision(self, ao, write, dtype, scale_dtype):
        theirs = self.layer(ao, dtype=dtype)
        weight = stow.load(write(theirs.state_dict()))["0.weight"]
        assert (weight.dtype, weight.scales.dtype) == (dtype, scale_dtype)
        assert torch.equal(weight.unpack()[1].float(), theirs[0].weight.scale.float())
        x = torch.randn(5, 96, dtype=dtype)
        torch.testing.assert_close(F.linear(x, weight, theirs[0].bias), theirs(x), rtol=0.02, atol=0.02)

    def test_weight_only_layers_keep_float_activations_also_once_saved_again(self, ao, write, tmp_path):
        def build():
            return nn.Sequential(nn.Embedding(50, 64), nn.Linear(64, 20))

        theirs, x = build(), tokens(vocab=50)
        config = ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32))
        ao.quantize_(theirs, config, lambda module, name: hasattr(module, "weight"))
        path = write(theirs.state_dict())
        for source in (path, stow.convert(path, tmp_path / "again.safetensors")):
            ours = stow.load_model(build, source)
            assert all(isinstance(layer.weight, stow.IntxTensor) for layer in ours)
            torch.testing.assert_close(ours(x), theirs(x), rtol=1e-5, atol=1e-5)

    def test_a_tied_transformer_has_one_packed_copy(self, ao, write):
        theirs = tiny_transformer(depth=1)
        ao.quantize_(theirs, ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32)))
        config = ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32))
        ao.quantize_(theirs, config, lambda module, name: isinstance(module, nn.Embedding))
        ours = stow.load_model(lambda: Transformer(depth=1), write(theirs.state_dict()))
        assert ours.head.weight is ours.embed.weight
        assert not ours.head.weight.config.weight_only
        with RoundingPerToken():
            assert (ours(tokens()) - theirs(tokens())).norm() < 2e-3 * theirs(tokens()).norm()

    def test_weights_that_share_storage_are_packed_once(self, ao, saved):
        layer = self.layer(ao)[0]
        state = stow.load(saved(nn.Sequential(layer, layer).state_dict()))
        assert state["0.weight"] is state["1.weight"]

    def test_parameters_and_whole_pickled_modules(self, ao, saved):
        theirs = self.layer(ao)
        del theirs[0].extra_repr  # torchao's own, which cannot be pickled
        for tree in (dict(theirs.named_parameters()), theirs):
            assert torch.equal(stow.load(saved(tree))["0.weight"].unpack()[0], theirs[0].weight.qdata)

    def test_other_types_are_refused_by_name(self, ao, write):
        model = nn.Sequential(nn.Linear(64, 16))
        ao.quantize_(model, ao.Int8WeightOnlyConfig())
        with pytest.raises(stow.UnsupportedError, match=r"'Int8Tensor' \('0.weight'\).*quantize_"):
            stow.load_model(lambda: nn.Sequential(nn.Linear(64, 16)), write(model.state_dict()))

    def test_other_shapes_are_refused_by_name(self, ao, saved):
        with pytest.raises(stow.UnsupportedError, match=r"blocks of \(1, 4\).*'0.weight'"):
            stow.load(saved(self.layer(ao, group=4).state_dict()))
        conv = ao.IntxUnpackedToInt8Tensor.from_hp(torch.randn(4, 32, 3, 3), (1, 32, 1, 1), torch.int4)
        with pytest.raises(stow.UnsupportedError, match=r"4 dimensions.*'conv'"):
            stow.load(saved({"conv": conv}))

    def test_a_config_beside_float_weights_stays_a_placeholder(self, ao, saved):
        tree = stow.load(saved({"config": ao.PerGroup(32), "weight": torch.ones(2)}))
        assert isinstance(tree["config"], stow.Foreign)
