"""Real ranks. A launch costs seconds, so each runs many checks."""

import os
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint.format_utils as stock

import rank_loading as loading
import rank_saving as saving
import torchstow as stow
from rank_tools import assert_holds, assert_same, reference, run
from torchstow.checkpoint import parameters
from torchstow.lab import on_ranks

pytestmark = [pytest.mark.slow, pytest.mark.linux]

GOLDEN = Path(__file__).parents[1] / "golden" / "distributed-1"


def launch(count, folder, *checks):
    assert on_ranks(count, run, folder, *checks) == [[check.__name__ for check in checks]] * count


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_two_ranks_train_and_save_and_one_or_three_resume(tmp_path):
    launch(
        2,
        tmp_path,
        saving.train_and_save,
        saving.an_optimizer_of_other_parameters_is_refused,
        saving.a_tree_comes_back_as_it_was_saved,
        saving.values_that_differ_between_ranks_are_reported,
        saving.a_save_replaces_the_checkpoint_and_keeps_other_files,
        saving.one_process_and_the_ranks_never_delete_each_others_save,
        saving.shards_inside_other_objects_are_saved_whole_or_refused,
        saving.a_save_error_on_one_rank_is_raised_on_all,
        saving.private_apis_hold,
        loading.a_function_may_shard_and_keeps_its_buffers,
        loading.a_buffer_on_meta_is_named_and_the_model_can_be_loaded_afterwards,
        loading.a_model_that_has_run_is_refilled_in_place,
        loading.keys_are_matched_as_on_one_machine,
        loading.load_hooks_run,
        loading.dtypes_are_kept_or_overridden,
        loading.quantizing_is_refused_and_a_quantized_file_is_dequantized,
        loading.a_rank_reads_only_its_slice,
        loading.tensor_parallelism_loads_and_saves,
    )
    launch(1, tmp_path, saving.resume, saving.stock_code_resumes_from_ours)
    launch(
        3,
        tmp_path,
        saving.resume,
        saving.stock_code_resumes_from_ours,
        loading.every_format_fills_a_sharded_model,
        loading.any_placement_loads_from_any_other,
        loading.a_load_error_on_one_rank_is_raised_on_all,
    )

    # And in a plain process, with no ranks at all.
    truth = torch.load(tmp_path / "truth.pt")
    whole = stow.load(tmp_path / "ours")
    assert whole["optimizer"].pop(parameters.KEY)["gradients"] == {}
    assert_same(whole, truth)
    for name in ("ours", "stock", "stock-named"):
        assert stow.verify(tmp_path / name)
        model = stow.load_model(reference, tmp_path / name)
        saving.assert_resumed(model, stow.load_optimizer(saving.adam(model), tmp_path / name), tmp_path)
    stock.dcp_to_torch_save(tmp_path / "ours", tmp_path / "merged.pt")
    merged = torch.load(tmp_path / "merged.pt")
    model.load_state_dict(merged["model"])
    assert_holds(model, truth["model"])


def test_meshes_of_two_dimensions(tmp_path):
    launch(4, tmp_path, loading.meshes_of_two_dimensions_load_and_save)


@pytest.mark.parametrize("victim", [0, 1], ids=["the coordinator", "another"])
def test_killing_a_rank_in_mid_save_leaves_the_previous_checkpoint(tmp_path, tmp_path_factory, victim):
    folder = shutil.copytree(GOLDEN, tmp_path / "run")
    last_words = tmp_path_factory.mktemp("victim") / "last-words"
    # The launcher reports whichever it notices first: the kill, or the survivor's lost connection.
    with pytest.raises(RuntimeError, match="A rank failed"):
        on_ranks(2, saving.die_in_mid_save, folder, victim, last_words)
    assert last_words.read_text() == f"rank {victim}"
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == {
        file.name: file.read_bytes() for file in GOLDEN.iterdir()
    }
    assert stow.verify(folder)
    if victim == 0:  # nobody was left to clean up, so the half-written folder shows when it died
        (leftover,) = set(os.listdir(tmp_path)) - {"run"}
        (file,) = (tmp_path / leftover).rglob("__0_0.distcp")
        assert 0 < file.stat().st_size < 2 << 17
