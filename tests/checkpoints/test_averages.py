"""`ema=True` gives the averaged weights, or says that it did not."""

import pytest
import torch

from workbench import diff, open_checkpoint

RAW = {"body.0.weight": torch.full((2, 2), 1.0), "head.fc_out.bias": torch.full((2,), 1.0)}
AVERAGED = {name: 2 * tensor for name, tensor in RAW.items()}


def renamed(tensors, prefix, dot="."):
    return {prefix + name.replace(".", dot): tensor for name, tensor in tensors.items()}


def check(checkpoint, expected, is_ema):
    torch.testing.assert_close(dict(checkpoint), expected)
    assert checkpoint.is_ema == is_ema


def test_mmengine_saves_the_average_as_the_state_dict():
    saved = {"meta": {}, "state_dict": AVERAGED, "ema_state_dict": {"steps": torch.tensor(3)} | renamed(RAW, "module.")}
    check(open_checkpoint(saved), AVERAGED, True)
    check(open_checkpoint(saved, ema=True), AVERAGED, True)
    check(open_checkpoint(saved, key="ema_state_dict"), RAW, False)


@pytest.mark.parametrize(
    ("name", "config", "plain", "buffers"),
    [
        ("epoch_3.pth", "", AVERAGED, RAW),
        ("iter_9.pth", "", RAW, AVERAGED),
        ("x.pth", "IterBasedRunner", RAW, AVERAGED),
    ],
)
def test_mmcv_swaps_the_copies_only_at_the_end_of_an_epoch(tmp_path, name, config, plain, buffers):
    state = plain | renamed(buffers, "ema_", "_")
    torch.save({"meta": {"epoch": 3, "config": config}, "state_dict": state}, tmp_path / name)
    checkpoint = open_checkpoint(tmp_path / name, ema=True)
    check(checkpoint, AVERAGED, True)
    assert "mmcv" in checkpoint.ema_note


@pytest.mark.parametrize("dot", ["", "."])
def test_an_average_of_one_part_leaves_the_frozen_parts(dot):
    frozen = {f"first_stage_model.{index}.weight": torch.ones(3) for index in range(9)}
    counters = {"model_ema.decay": torch.tensor(0.9), "model_ema.num_updates": torch.tensor(4)}
    state = renamed(RAW, "model.") | frozen | counters | renamed(AVERAGED, "model_ema.", dot)
    check(open_checkpoint({"state_dict": state}, ema=True), renamed(AVERAGED, "model.") | frozen, True)


def test_counters_and_codebook_sums_are_no_average():
    for extra in {"model_ema.decay": torch.tensor(0.9)}, {"ema_codebook": torch.ones(2), "codebook": torch.ones(2)}:
        checkpoint = open_checkpoint(RAW | extra, ema=True)
        check(checkpoint, RAW | extra, False)
        assert "no averaged weights" in repr(checkpoint)


def test_a_diff_says_which_side_is_averaged():
    found = diff({"model": RAW, "ema": AVERAGED}, {"model": RAW}, ema=True)
    assert found.is_ema == (True, False)
    assert "(averaged) → the state dict (not averaged)" in repr(found)
    assert "no averaged weights" in repr(diff(RAW, RAW, ema=True))
