"""Loading into a model that the checkpoint does not quite fit."""

import copy
import warnings

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

from workbench import Workbench, WorkbenchError, open_checkpoint
from workbench.surgery.loading.pretrained import load_pretrained


class Net(nn.Module):
    def __init__(self, classes=10, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.stem = nn.Conv2d(3, 8, 3)
        self.body = nn.Sequential(nn.BatchNorm2d(8), nn.Conv2d(8, 6, 3))
        self.head = nn.Linear(6, classes)

    def forward(self, x):
        return self.head(self.body(self.stem(x)).mean((2, 3)))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(5, 4), nn.Linear(4, 5, bias=False)
        self.out.weight = self.embed.weight


def state(model):
    return copy.deepcopy(dict(model.state_dict()))


def assert_same(model, expected):
    assert_close(dict(model.state_dict()), dict(expected), rtol=0, atol=0)


def test_a_load_is_planned_applied_undone_and_repeated_as_code(tmp_path):
    saved, model = Net(seed=1), Net()
    torch.save({"model": {f"net.{name}": tensor for name, tensor in saved.state_dict().items()}}, tmp_path / "w.pth")
    before, wb = state(model), Workbench(model, torch.ones(1, 3, 8, 8))
    plan = wb.load(tmp_path / "w.pth", dry_run=True)
    assert (plan.loaded, plan.share, plan.rules) == (list(before), 1.0, {"^net": ""})
    assert_same(model, before)
    wb.load(tmp_path / "w.pth")
    assert_same(model, saved.state_dict())
    repeated = Net(seed=2)
    exec(wb.code(), {"model": repeated})
    assert_same(repeated, saved.state_dict())
    wb.undo()
    assert_same(model, before)
    (tmp_path / "w.pth").unlink()
    wb.redo()
    assert_same(model, saved.state_dict())


def test_a_recipe_names_weights_that_are_in_memory_and_keeps_how_a_file_was_opened(tmp_path):
    plain, averaged = state(Net(seed=1)), state(Net(seed=2))
    torch.save({"model": plain, "model_ema": averaged}, tmp_path / "w.pth")
    for source, callables in (averaged, {"state_dict": averaged}), (open_checkpoint(tmp_path / "w.pth", ema=True), {}):
        wb, other = Workbench(Net()), Workbench(Net())
        wb.load(source)
        wb.recipe.save(tmp_path / "recipe.yaml")
        other.apply(tmp_path / "recipe.yaml", callables=callables)
        assert_same(other.model, averaged)


def compile_body(model):
    model.body = torch.compile(model.body)
    return model


def parallel_body(model):
    model.body = nn.DataParallel(model.body)
    return model


WRAPPERS = [torch.compile, nn.DataParallel, lambda m: torch.compile(nn.DataParallel(m)), compile_body, parallel_body]


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_keys_saved_through_wrappers_load_into_the_plain_model_and_back(tmp_path, wrap):
    expected, plain, inner = state(Net(seed=1)), Net(), Net()
    torch.save(wrap(Net(seed=1)).state_dict(), tmp_path / "w.pth")
    Workbench(plain).load(tmp_path / "w.pth", strict=True)
    assert_same(plain, expected)
    tensors = list(inner.state_dict().values())
    Workbench(wrap(inner)).load(expected, strict=True)
    assert_close(tensors, list(expected.values()), rtol=0, atol=0)


def test_a_head_with_another_class_count_is_skipped_and_the_rest_loads():
    saved, model = state(Net(10, seed=1)), Net(3)
    head = {name: tensor for name, tensor in state(model).items() if "head" in name}
    report = Workbench(model).load(saved)
    assert (report.skipped, report.missing, report.unused) == (["head.weight", "head.bias"], [], [])
    assert "head has 10 classes and the model's 3" in repr(report)
    assert report.share == pytest.approx(1 - 21 / sum(parameter.numel() for parameter in model.parameters()))
    assert report.table().loc["head.bias", "status"] == "skipped"
    assert_same(model, saved | head)


def test_nothing_is_broadcast_transposed_or_rounded():
    model = nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 3), nn.Linear(3, 2))
    before = state(model)
    saved = before | {"0.weight": torch.ones(1, 8), "1.weight": torch.ones(4, 3), "1.bias": torch.ones(3).char()}
    assert Workbench(model).load(saved).skipped == ["0.weight", "1.weight", "1.bias"]
    assert_same(model, before)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda s: s.pop("head.bias"),
        lambda s: s.update(more=torch.ones(9)),
        lambda s: s.update(Net(3).head.state_dict(prefix="head.")),
    ],
)
def test_strict_refuses_anything_missing_unused_or_skipped(spoil):
    saved, model = state(Net(seed=1)), Net()
    before = state(model)
    spoil(saved)
    with pytest.raises(WorkbenchError, match="does not fit the model exactly"):
        Workbench(model).load(saved, strict=True)
    assert_same(model, before)


def test_when_no_key_matches_the_error_proposes_a_renaming_that_works():
    saved, wb = state(Net(seed=1)), Workbench(Net())
    both = {f"{who}.{name}": tensor for who in ("student", "teacher") for name, tensor in saved.items()}
    with pytest.raises(WorkbenchError, match=r"rename=\{'\^student': ''\} or rename=\{'\^teacher': ''\}"):
        wb.load(both)
    with pytest.raises(WorkbenchError, match=r"rename=\{'\^student': ''\}"):
        wb.load(both, drop="teacher", match="exact")
    assert len(wb.load(both, rename={"^teacher": ""}).unused) == len(saved)
    assert_same(wb.model, saved)


def test_a_proposal_can_be_passed_back():
    saved = nn.ModuleDict({"stem": nn.Linear(2, 4), "p": nn.Linear(4, 4), "q": nn.Linear(4, 4)})
    wb = Workbench(nn.ModuleDict({"stem": nn.Linear(2, 4), "x": nn.Linear(4, 4), "y": nn.Linear(4, 4)}))
    report = wb.load(saved, dry_run=True)
    assert len(report.missing) == 4
    wb.load(saved, rename=report.proposals[0], strict=True)
    assert torch.equal(wb.model.y.weight, saved.q.weight)


def test_one_name_of_a_tied_pair_fills_both(tmp_path):
    for name in ("embed.weight", "out.weight"):
        safetensors.torch.save_file({name: torch.full((5, 4), 2.0)}, tmp_path / "w")
        model = Tied()
        report = Workbench(model).load(tmp_path / "w", strict=True)
        assert (report.loaded, report.missing, report.share) == (["embed.weight", "out.weight"], [], 1.0)
        assert model.out.weight is model.embed.weight
        assert model.out.weight.eq(2).all()


def train_a_step(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model(torch.randn(2, 3, 8, 8)).square().sum().backward()
    optimizer.step()


def test_weight_orig_and_weight_mask_load_as_a_masked_weight():
    saved, wb = Net(seed=1), Workbench(Net())
    prune.l1_unstructured(saved.head, "weight", 0.5)
    wb.load(saved.state_dict(), strict=True)
    assert torch.equal(wb.model.head.weight, saved.head.weight)
    wb.undo()
    wb.redo()
    train_a_step(wb.model)
    assert torch.equal(wb.model.head.weight != 0, saved.head.weight_mask.bool())
    also_pruned = Net()
    prune.identity(also_pruned.head, "weight")
    Workbench(also_pruned).load(saved.state_dict(), strict=True)
    assert_same(also_pruned, saved.state_dict())


def test_masks_frozen_flags_and_dtype_survive_a_load():
    wb, saved = Workbench(Net().double()), Net(seed=1)
    wb.freeze("stem")
    wb.prune("body", amount=0.5)
    kept = wb.model.body[1].weight != 0
    assert "masks still hold" in repr(wb.load(saved))
    assert torch.equal(wb.model.body[1].weight, saved.body[1].weight.double() * kept)
    assert not wb.model.stem.weight.requires_grad


def test_a_read_that_fails_midway_leaves_the_model_as_it_was(tmp_path):
    saved = state(Net(seed=1)) | {"head.bias": torch.full((10,), 3.0)}
    torch.save(saved, tmp_path / "w")
    last = saved["head.bias"].numpy().tobytes()
    (tmp_path / "w").write_bytes((tmp_path / "w").read_bytes().replace(last, bytes(len(last))))
    model = Net()
    before = state(model)
    with pytest.raises(WorkbenchError, match="checksum"):
        Workbench(model).load(tmp_path / "w")
    assert_same(model, before)


def test_drop_and_filter():
    saved, wb = state(Net(seed=1)) | {"aux.weight": torch.ones(2)}, Workbench(Net())
    assert wb.load(saved, drop="aux", strict=True).dropped == ["aux.weight"]
    assert wb.load(saved, drop=["re:^aux", "head.*"]).missing == ["head.weight", "head.bias"]
    wb.load(saved, filter_fn=lambda tensors: {"head.bias": tensors["head.bias"] * 2})
    wb.load(saved, filter_fn=lambda _, model: {"stem.bias": torch.ones_like(model.stem.bias)})
    assert torch.equal(wb.model.head.bias, saved["head.bias"] * 2)
    assert wb.model.stem.bias.eq(1).all()
    with pytest.raises(WorkbenchError, match="must return the state dict"):
        wb.load(saved, filter_fn=lambda _: None)


def test_matching_by_order_reshapes_and_refuses_a_misalignment():
    expected, model = state(Net(seed=1)), Net()
    flat = {f"p{index}": tensor.flatten() for index, tensor in enumerate(expected.values())}
    assert "stem.weight" in Workbench(model).load(flat, match="order", strict=True).adapted
    assert_same(model, expected)
    with pytest.raises(WorkbenchError, match=r"its tensor 2, 'p2', with 'stem\.bias'|its tensor \d+, 'p\d+'"):
        Workbench(model).load(flat, match="order", drop="p1")


def test_a_model_can_swap_its_own_layers():
    model = nn.ModuleDict({"a": nn.Linear(2, 2), "b": nn.Linear(2, 2)})
    before = state(model)
    Workbench(model).load(model.state_dict(), rename={"a": "b", "b": "a"})
    assert_close((model.a.weight, model.b.weight), (before["b.weight"], before["a.weight"]))


def test_a_model_on_the_meta_device_gets_real_values():
    with torch.device("meta"):
        model = Tied()
    saved = Tied()
    Workbench(model).load(saved)
    assert_same(model, saved.state_dict())
    assert model.out.weight is model.embed.weight
    assert model.out.weight.data_ptr() != saved.out.weight.data_ptr()


class Counting(nn.Linear):
    calls = 0

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, saved):
        self.calls = saved["calls"]


def test_extra_state_is_loaded_and_undone(tmp_path):
    saved, wb = nn.Sequential(Counting(2, 2)), Workbench(nn.Sequential(Counting(2, 2)))
    saved[0].calls = 7
    torch.save(nn.DataParallel(saved).state_dict(), tmp_path / "w")
    wb.load(tmp_path / "w", strict=True)
    assert wb.model[0].calls == 7
    wb.undo()
    assert wb.model[0].calls == 0


def test_a_quantized_model_loads_its_packed_weights(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        saved, model = (torch.ao.quantization.quantize_dynamic(Net(seed=seed).eval(), {nn.Linear}) for seed in (1, 2))
        torch.save(saved.state_dict(), tmp_path / "w")
        Workbench(model).load(tmp_path / "w", strict=True)
        assert torch.equal(model(torch.ones(1, 3, 8, 8)), saved(torch.ones(1, 3, 8, 8)))


class FromJax(Net):
    def load_pretrained(self, path):
        arrays = np.load(path)
        self.head.weight.data.copy_(torch.from_numpy(arrays["head/kernel"]).T)
        self.head.bias = nn.Parameter(torch.from_numpy(arrays["head/bias"]))


def test_an_npz_goes_to_the_models_own_loader_and_is_still_all_or_nothing(tmp_path):
    kernel, bias = np.arange(60, dtype="f4").reshape(6, 10), np.ones(10, "f4")
    np.savez(tmp_path / "whole.npz", **{"head/kernel": kernel, "head/bias": bias})
    np.savez(tmp_path / "half.npz", **{"head/kernel": kernel})
    wb = Workbench(FromJax())
    before, parameter = state(wb.model), wb.model.head.bias
    with pytest.raises(WorkbenchError, match="custom load function failed"):
        wb.load(tmp_path / "half.npz")
    assert_same(wb.model, before)
    assert wb.load(tmp_path / "whole.npz").loaded == ["head.weight", "head.bias"]
    assert_same(wb.model, before | {"head.weight": torch.tensor(kernel.T), "head.bias": torch.tensor(bias)})
    assert wb.model.head.bias is parameter
    wb.undo()
    assert_same(wb.model, before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"match": "fuzzy"}, "match must be"),
        ({"rename": "a"}, "not a dict of rules"),
        ({"drop": 3}, "not a pattern"),
        ({"grid": (1, 2, 3)}, "grid must be"),
        ({"label_offset": -1}, "whole number"),
        ({"first_conv": "stme"}, "Did you mean 'stem'"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(WorkbenchError, match=message):
        Workbench(Net()).load(Net(), **options)


def test_a_load_that_changes_nothing_or_brings_nan_says_so():
    model = nn.Linear(1, 1).half()
    assert "already had these values" in repr(Workbench(model).load(copy.deepcopy(model)))
    report = Workbench(model).load({"weight": torch.full((1, 1), float("nan")), "bias": torch.ones(1)})
    assert report.notes == ["NaN or infinite in the checkpoint, and now in the model: 'weight'."]


def test_many_names_are_reported_as_the_layers_that_they_make_up():
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(5)))
    saved = model.state_dict() | {f"{n}.mask": torch.ones(3) for n in range(5)} | {"aux.a.b": torch.ones(7)}
    assert "Not used by the model: '*.mask' and 'aux' (6 tensors)." in Workbench(model).load(saved).notes
    first = {name: tensor + 1 for name, tensor in saved.items() if name in ("0.weight", "0.bias")}
    assert "Missing from the checkpoint: '1', '2', '3' and '4' (8 tensors)." in Workbench(model).load(first).notes


def test_matching_by_order_undoes_the_sorting_of_a_safetensors_file(tmp_path):
    source, model = (nn.Sequential(*(nn.Linear(2, 2) for _ in range(12))) for _ in range(2))
    safetensors.torch.save_file(source.state_dict(prefix="x."), tmp_path / "w")
    assert "guessed" in repr(Workbench(model).load(tmp_path / "w", match="order"))
    torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)


def test_a_prefix_with_one_exception_is_two_rules_and_a_conv_head_is_found_for_a_linear_one():
    body = {name: nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)) for name in "abcde"}
    source = nn.ModuleDict(body | {"fc": nn.Linear(2, 5)})
    report = Workbench(nn.ModuleDict({"body": nn.ModuleDict(body), "head": nn.Conv2d(2, 5, 1)})).load(source)
    assert (len(report.rules), report.adapted, report.share) == (2, ["head.weight"], 1)


def test_matching_by_order_does_not_scramble_a_transposed_matrix():
    with pytest.raises(WorkbenchError, match="its transpose"):
        Workbench(nn.Linear(8, 4)).load({"w": torch.randn(8, 4), "b": torch.randn(4)}, match="order")


def test_a_load_function_can_fill_a_model_on_the_meta_device(tmp_path):
    torch.save(expected := state(Net(seed=1)), tmp_path / "w.pth")
    with torch.device("meta"):
        wb = Workbench(Net())
    wb.load(tmp_path / "w.pth", load_fn=lambda model, path: model.load_state_dict(torch.load(path), assign=True))
    assert_same(wb.model, expected)
    wb.undo()
    assert wb.model.head.weight.is_meta


def test_pretrained_weights_may_be_numpy_arrays():
    expected, model = state(Net(seed=1)), Net()
    load_pretrained(model, {name: tensor.numpy() for name, tensor in expected.items()})
    assert_same(model, expected)
