"""The shortcuts that checks take on a large model: they save work, and change no answer."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from workbench import Workbench, WorkbenchError
from workbench.analysis.channels.checking.proof import Prover
from workbench.model.journal import Journal
from workbench.model.running import quick_products as quick
from workbench.model.running.quick_products import quick_products, remembering_products
from workbench.tensors.dispatch import Intercept

IDS = {"input_ids": torch.arange(32)[None] + 3}


@pytest.fixture(autouse=True)
def every_model_is_large(monkeypatch):
    monkeypatch.setattr(quick, "LARGE_MODEL", 1)
    monkeypatch.setattr(quick, "LARGE_WEIGHT", 64)


class Products(TorchDispatchMode):
    """Counts the multiply-adds that reach PyTorch's kernels."""

    work = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            self.work += args[-2].numel() * args[-1].shape[1]
        return func(*args, **(kwargs or {}))


def work_of(call):
    with Products() as counter:
        call()
    return counter.work


def llama(blocks=4, **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=blocks, **sizes, **settings)
    return transformers.LlamaForCausalLM(config).eval()


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_removing_a_block_makes_every_check_for_about_two_forward_passes(dropout, monkeypatch):
    model = llama(attention_dropout=dropout)
    one_pass, wb, reports = work_of(lambda: model(**IDS)), Workbench(copy.deepcopy(model), IDS), []
    assert one_pass < work_of(lambda: reports.append(wb.remove("model.layers.1"))) < 2 * one_pass
    monkeypatch.setattr(quick, "LARGE_MODEL", 1 << 60)
    plain = Workbench(model, IDS).remove("model.layers.1")
    assert "a backward pass" in plain.checked
    assert (repr(reports[0]), reports[0].drift) == (repr(plain), pytest.approx(plain.drift))


def test_the_first_trace_multiplies_by_no_weight_and_finds_the_same(monkeypatch):
    model, made = llama(), []
    assert work_of(lambda: made.append(Workbench(model, IDS))) == 0
    monkeypatch.setattr(quick, "LARGE_MODEL", 1 << 60)
    assert made[0].layers().equals(Workbench(model, IDS).layers())


class Filtering(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.score, self.out, self.count = nn.Linear(16, 16, bias=False), nn.Linear(16, 2), count

    def forward(self, x):
        return self.out(x[: self.count(self.score(x)[:, 0])])


@pytest.mark.parametrize(
    "count",
    [
        lambda scores: int((scores > 0).sum()),
        lambda scores: sum(each > 0 for each in scores.tolist()),
        lambda scores: int((scores.detach().numpy() > 0).sum()),
        lambda scores: int(scores.sign().relu().sum().item()),
    ],
)
def test_shapes_that_depend_on_values_come_from_the_real_ones(count):
    torch.manual_seed(0)
    model, inputs = Filtering(count), torch.randn(20, 16)
    assert len(model(inputs))
    assert Workbench(model, inputs).layers().loc["out", "output_shape"] == tuple(model(inputs).shape)


def test_a_run_that_starts_again_for_the_values_leaves_no_trace():
    class Counting(Filtering):
        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    model = Counting(lambda scores: int((scores > 0).sum()))
    model.calls = nn.Buffer(torch.zeros(()))
    Workbench(model, torch.randn(20, 16))
    assert model.calls == 0


def test_a_hook_of_the_user_never_sees_zeros_for_a_product():
    model, inputs, seen = nn.Sequential(nn.Linear(16, 16)), torch.randn(2, 16), []
    model[0].register_forward_hook(lambda module, args, output: seen.append(output))
    Workbench(model, inputs)
    assert torch.equal(seen[0], nn.functional.linear(inputs, *model.parameters()))


def test_an_edit_that_breaks_the_backward_pass_is_still_refused():
    class Adding(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc, self.act = nn.Linear(16, 16), nn.GELU()

        def forward(self, x):
            y = self.act(self.fc(x))
            y += x
            return y

    with pytest.raises(WorkbenchError, match="breaks a backward pass"):
        Workbench(Adding(), torch.randn(4, 16)).replace("act", nn.Sigmoid())


@pytest.mark.parametrize("write", ["journal", "cut", "data", "input", "output"])
def test_a_remembered_product_is_not_used_after_a_write(write):
    model, inputs = nn.Linear(16, 16, bias=False), torch.randn(2, 16)
    with torch.no_grad(), remembering_products():
        with quick_products(model):
            first = model(inputs)
            {"data": model.weight.data, "input": inputs, "output": first}.get(write, torch.ones(1)).mul_(2)
        if write == "journal":
            Journal(model).write(model.weight, -model.weight)
        elif write == "cut":
            Journal(model).keep(model.weight, {0: range(15, -1, -1)})
        with quick_products(model):
            second = model(inputs)
    assert torch.equal(second, model(inputs))


def test_bfloat16_products_in_float32_agree_with_exact_ones(monkeypatch):
    monkeypatch.setattr(quick, "_lacks_half_arithmetic", lambda: True)
    monkeypatch.setattr(quick, "CPU_CHUNK", 64)
    model, inputs = nn.Linear(32, 50).bfloat16(), torch.randn(3, 4, 32).bfloat16()
    with torch.no_grad(), quick_products(model):
        found = model(inputs)
    torch.testing.assert_close(found, copy.deepcopy(model).double()(inputs.double()).bfloat16())


@pytest.mark.parametrize("method", ["best", "taylor"])
def test_calibration_makes_no_bfloat16_products_on_a_cpu_that_lacks_them(monkeypatch, method):
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16)).bfloat16()
    wb, dtypes = Workbench(model), set()
    wb.calibrate(torch.randn(256, 16).bfloat16().split(64), loss=lambda model, batch: model(batch).square().mean())
    monkeypatch.setattr(quick, "_lacks_half_arithmetic", lambda: False)
    native = wb.prune(amount=0.5, method=method).drift
    wb.undo()

    def watch(operator, args, kwargs):
        dtypes.update([args[-1].dtype] if operator in quick.MATRIX_PRODUCTS else [])
        return operator(*args, **kwargs)

    monkeypatch.setattr(quick, "_lacks_half_arithmetic", lambda: True)
    with Intercept(watch):
        assert wb.prune(amount=0.5, method=method).drift == pytest.approx(native, rel=0.05)
    assert dtypes == {torch.float32}


class Block(nn.Module):
    def __init__(self, is_rigid):
        super().__init__()
        self.up, self.down, self.is_rigid = nn.Linear(16, 24), nn.Linear(24, 16), is_rigid

    def forward(self, x):
        hidden = self.up(x).relu()
        return x + self.down(hidden.view(len(x), 24 if self.is_rigid else -1))


def test_like_blocks_get_one_trial_cut_and_unlike_ones_their_own(monkeypatch):
    model = nn.Sequential(nn.Linear(4, 16), *map(Block, [False, True, False, True, False]), nn.Linear(16, 2))
    tried, prove, wb = set(), Prover.prove, Workbench(model, torch.randn(3, 4))
    monkeypatch.setattr(Prover, "prove", lambda self, cut: tried.update(g.name for g in cut) or prove(self, cut))
    groups = dict(wb.channel_groups())
    assert tried == {"0", "1.up", "2.up"}
    assert [name for name, group in groups.items() if "for granted" in group.status] == ["2.up", "4.up"]
    monkeypatch.setattr(quick, "LARGE_MODEL", 1 << 60)
    assert groups == dict(wb.channel_groups())


def test_listing_groups_multiplies_no_more_at_twice_the_depth():
    shallow, deep = (work_of(Workbench(llama(blocks), IDS).channel_groups) for blocks in (2, 4))
    assert 0 < shallow == deep
