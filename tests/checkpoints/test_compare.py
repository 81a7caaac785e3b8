import copy
import math

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import prune

from workbench import WorkbenchError, convert_checkpoint, diff, open_checkpoint


def records(difference):
    return {entry.name: entry.record() for entry in difference._entries}


def test_every_kind_of_change_is_told_apart(tmp_path):
    torch.manual_seed(0)
    a = {name: torch.randn(size, 3) for size, name in enumerate(["same", "moved", "old", "grown", "gone"], 2)}
    b = {"same": a["same"], "moved": a["moved"] + 1, "new": a["old"], "grown": torch.ones(9, 3), "extra": torch.ones(7)}
    torch.save({"model": a}, tmp_path / "a")
    safetensors.torch.save_file(b, tmp_path / "b")
    found = diff(tmp_path / "a", tmp_path / "b")
    assert (found.unchanged, found.changed, found.reshaped) == (["same", "new"], ["moved"], ["grown"])
    assert (found.added, found.removed, found.renamed) == (["extra"], ["gone"], {"old": "new"})
    assert not found.identical
    assert diff(a, tmp_path / "a").identical


def test_measures_agree_with_the_obvious_computation_across_chunks(tmp_path):
    torch.manual_seed(0)
    a = torch.randn(700, 1000) * (torch.rand(700, 1000) > 0.2)
    b = ((a + 0.1 * torch.randn(700, 1000)) * (torch.rand(700, 1000) > 0.5)).bfloat16()
    torch.save({"w": a.T.contiguous().T}, tmp_path / "a")
    found = records(diff(tmp_path / "a", {"w": b}))["w"]
    a, b = a.double().flatten(), b.double().flatten()
    assert found["relative_change"] == pytest.approx(((b - a).norm() / a.norm()).item())
    assert found["cosine"] == pytest.approx(torch.cosine_similarity(a, b, 0).item())
    assert found["max_change"] == (b - a).abs().max().item()
    assert found["mask_change"] == ((a == 0) != (b == 0)).double().mean().item()
    assert found["newly_zero"] == ((a != 0) & (b == 0)).sum().item()


def test_nan_zero_empty_and_huge_values():
    nan = torch.tensor([1.0, math.nan, math.inf])
    a = {"nan": nan, "broke": torch.ones(2), "zero": torch.zeros(2), "empty": torch.ones(0), "big": torch.tensor(2**60)}
    b = a | {"nan": nan.clone(), "broke": torch.tensor([1, math.nan]), "zero": torch.ones(2), "big": a["big"] + 1}
    found = diff(a, b)
    assert (found.unchanged, found.changed) == (["nan", "empty"], ["broke", "zero", "big"])
    assert records(found)["broke"]["newly_nonfinite"] == 1
    assert records(found)["zero"]["relative_change"] == math.inf


def network():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16)) for _ in range(3)))


def test_fine_tuning_is_traced_to_its_layers_through_a_renaming_and_not_to_running_statistics():
    before, after = network(), network()
    with torch.no_grad():
        after(torch.randn(4, 16))
        after[2][0].weight *= 1.5
        after[1][0].weight *= 1.01
    found = diff(before, nn.DataParallel(nn.ModuleDict({"backbone": after})))
    assert list(found.most_moved()) == ["backbone.2.0", "backbone.1.0"]
    assert (found.rules, found.added, found.removed) == ({"^": "backbone"}, [], [])


def test_what_only_gained_a_prefix_is_unchanged_and_not_identical():
    found = diff(network(), nn.ModuleDict({"backbone": network()}))
    assert found.unchanged == [f"backbone.{name}" for name in network().state_dict()]
    assert not found.identical


def test_the_counts_of_a_diff_add_up_and_keep_statistics_apart():
    after = network()
    with torch.no_grad():
        after(torch.randn(4, 16))
        after[2][0].weight *= 1.5
    headline = repr(diff(network(), nn.ModuleDict({"backbone": after}))).splitlines()[0]
    assert headline.endswith("1 changed · 9 statistics moved · 11 unchanged · 21 of all 21 renamed")


def test_values_settle_a_renaming_that_names_cannot():
    torch.manual_seed(0)
    p, q = torch.randn(2, 30, 30)
    a = {"p.weight": p, "q.weight": q}
    assert diff(a, {"x.weight": q, "y.weight": p}).renamed == {"q.weight": "x.weight", "p.weight": "y.weight"}
    assert diff(a, {"x.weight": p + 0.01, "y.weight": torch.randn(30, 30)}).renamed == {"p.weight": "x.weight"}


def test_a_model_pruned_by_pytorch_shows_as_a_mask_change():
    before, after = network(), network()
    prune.l1_unstructured(after[0][0], "weight", 0.25)
    found = diff(before, after)
    assert (found.changed, found.added) == (["0.0.weight"], [])
    assert records(found)["0.0.weight"]["mask_change"] == 0.25


def test_convert_renames_drops_and_casts_into_a_file_that_safetensors_reads(tmp_path):
    state = network().state_dict()
    state["tied"], state["turned"] = state["0.0.weight"], state["0.0.weight"].T
    torch.save({"state_dict": state, "epoch": 1}, tmp_path / "a.pth")
    kept = copy.deepcopy(state)
    out = tmp_path / "new" / "b.safetensors"
    result = convert_checkpoint(tmp_path / "a.pth", out, rename={"^0": "stem"}, drop=["2", "*.running_*"], dtype="bf16")
    expected = {
        ("stem" + name[1:] if name[0] == "0" else name): tensor.bfloat16() if tensor.is_floating_point() else tensor
        for name, tensor in kept.items()
        if name[0] != "2" and "running" not in name
    }
    torch.testing.assert_close(safetensors.torch.load_file(out), expected, rtol=0, atol=0)
    assert list(result) == list(expected)


def test_convert_replaces_only_its_own_files_and_loses_nothing_when_it_fails(tmp_path):
    source, path = tmp_path / "source.safetensors", tmp_path / "w.safetensors"
    safetensors.torch.save_file({"small": torch.ones(2), "large": torch.tensor([1e6])}, source)
    path.write_bytes(original := source.read_bytes())
    with pytest.raises(WorkbenchError, match="overwrite=True"):
        convert_checkpoint(source, path)
    with pytest.raises(WorkbenchError, match="depends on"):
        convert_checkpoint(source, source, overwrite=True)
    with pytest.raises(WorkbenchError, match="'large' has values that float16 cannot hold"):
        convert_checkpoint(source, path, dtype=torch.float16, overwrite=True)
    with pytest.raises(WorkbenchError, match=r"matches 'smal'\. Did you mean 'small'"):
        convert_checkpoint(source, path, drop="smal", overwrite=True)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [original, original]
    convert_checkpoint(source, path, overwrite=True)
    convert_checkpoint(source, path, dtype={"*": torch.float16, "large": torch.float32})
    assert {name: tensor.dtype for name, tensor in open_checkpoint(path).items()} == {
        "small": torch.float16,
        "large": torch.float32,
    }
