"""Whatever was saved comes back as the same model, or is refused."""

import copy
from collections import OrderedDict

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

from workbench import Workbench, WorkbenchError, apply_to_checkpoint, restore, surgery

X = torch.linspace(-2, 2, 24).view(3, 8)


class Block(nn.Module):
    def __init__(self, scale=1.0, act=functional.relu):
        super().__init__()
        self.fc, self.norm, self.scale, self.act = nn.Linear(8, 8), nn.LayerNorm(8), scale, act
        self.cached_for, self.cache = 0, None

    def forward(self, x):
        if self.cached_for != len(x):
            self.cached_for, self.cache = len(x), torch.ones(len(x), 1)
        return x + self.scale * self.cache * self.act(self.norm(self.fc(x)))


def build(seed=0, width=6, **options):
    torch.manual_seed(seed)
    blocks = nn.Sequential(Block(**options), Block(0.5), Block(2.0))
    head = nn.Sequential(nn.Linear(8, width), nn.ReLU(), nn.Dropout(), nn.Linear(width, 4))
    return nn.Sequential(OrderedDict(blocks=blocks, head=head)).eval()


def assert_same(found, expected):
    assert str(found) == str(expected)
    assert list(found.state_dict()) == list(expected.state_dict())
    assert torch.equal(found(X), expected(X))


def narrow_in_place(model):
    first, last = model.head[0], model.head[3]
    first.weight, first.bias, last.weight = map(
        nn.Parameter, (first.weight[:3], first.bias[:3], last.weight[:, :3].clone())
    )
    first.out_features = last.in_features = 3


def swap_blocks(model):
    model.blocks[0], model.blocks[1] = model.blocks[1], model.blocks[0]


SAME_TENSORS = {
    "activation": lambda m: m.head.__setitem__(1, nn.LeakyReLU(0.3)),
    "setting": lambda m: setattr(m.blocks[0].norm, "eps", 0.5),
    "own setting": lambda m: setattr(m.blocks[0], "scale", 3),
    "appended": lambda m: m.head.append(nn.Softmax(1)),
    "swapped": swap_blocks,
    "tied": lambda m: setattr(m.blocks[1].fc, "weight", m.blocks[0].fc.weight),
}
OTHER_TENSORS = {
    "head": lambda m: m.head.__setitem__(3, nn.Linear(6, 9, bias=False)),
    "bias": lambda m: setattr(m.head[0], "bias", None),
    "parameter": lambda m: setattr(m.blocks[0], "extra", nn.Parameter(torch.rand(3))),
    "deleted": lambda m: m.blocks.__delitem__(0),
    "inserted": lambda m: m.blocks.insert(1, nn.BatchNorm1d(8).eval()),
    "wrapped": lambda m: m.blocks.__setitem__(1, nn.Sequential(m.blocks[1], nn.Tanh())),
    "narrowed": narrow_in_place,
}
BY_FUNCTION = {
    "replace": lambda m: surgery.replace(m, "blocks.0.norm", nn.LayerNorm(8, eps=0.5)),
    "slim": lambda m: surgery.slim(m, X, "head.0", 0.5),
    "remove": lambda m: surgery.remove(m, "blocks.1"),
    "lora": lambda m: surgery.add_lora(m, rank=2),
    "factorize": lambda m: surgery.factorize(m, "blocks.0.fc", rank=2),
    "insert": lambda m: surgery.insert(m, nn.Tanh(), after="blocks.0.fc"),
}


def nudge(model):
    for parameter in model.parameters():
        parameter.data += 0.1 * parameter.requires_grad


@pytest.mark.parametrize("changed_only", [False, True])
@pytest.mark.parametrize("name", [*SAME_TENSORS, *OTHER_TENSORS, *BY_FUNCTION])
def test_a_change_outside_the_workbench_comes_back(tmp_path, name, changed_only):
    wb = Workbench(build(), X)
    (SAME_TENSORS | OTHER_TENSORS | BY_FUNCTION)[name](wb.model)
    wb.model(X)
    wb.save(tmp_path, changed_only=changed_only)
    assert_same(restore(tmp_path, build(seed=int(not changed_only))), wb.model)


@pytest.mark.parametrize("name", [*SAME_TENSORS, *BY_FUNCTION])
def test_a_change_before_the_workbench_comes_back_whether_or_not_it_is_made_again(tmp_path, name):
    change, model, again = (SAME_TENSORS | BY_FUNCTION)[name], build(), build(1)
    change(model), change(again), nudge(model)
    wb = Workbench(model, X)
    wb.replace_head(3) if name != "appended" else wb.freeze()
    wb.save(tmp_path)
    for start in (build(1), copy.deepcopy(again), again):
        assert_same(restore(tmp_path, start), model)


class Parent(nn.Module):
    def __init__(self, heads):
        super().__init__()
        self.inner = Scaled()
        self.inner.heads = heads

    def forward(self, x):
        return x.unflatten(1, (self.inner.heads, -1)).softmax(2).flatten(1)


def test_a_number_that_only_the_parent_reads_comes_back(tmp_path):
    Workbench(Parent(2)).save(tmp_path)
    assert_same(restore(tmp_path, Parent(4)), Parent(2))


def test_edits_by_method_and_by_function_come_back_in_their_order(tmp_path):
    wb = Workbench(build(), X)
    wb.add_lora("blocks.2.fc", rank=2)
    surgery.remove(wb.model, "blocks.0")
    with wb.transaction():
        wb.duplicate("blocks.1")
        nudge(wb.model)
        wb.save(tmp_path)
    assert_same(restore(tmp_path, build(1)), wb.model)


@pytest.mark.parametrize(
    ("saved", "given", "message"),
    [
        (build, lambda: build(width=5), "shapes differ for 'head.0.weight'.*'head.0' was saved with out_features=6"),
        (lambda: build(act=torch.tanh), build, "'blocks.0' was saved with act=tanh, and has act=relu"),
        (lambda: nn.Sequential(Block(), Scaled()), lambda: nn.Sequential(Block(), nn.ReLU()), "saved as a Scaled"),
    ],
)
def test_what_data_cannot_repeat_is_refused_by_name(tmp_path, saved, given, message):
    Workbench(saved()).save(tmp_path)
    before = copy.deepcopy(model := given())
    with pytest.raises(WorkbenchError, match=message):
        restore(tmp_path, model)
    assert_same(model, before)


class Scaled(nn.Module):
    def __init__(self, state=None):
        super().__init__()
        self.state = state or {"by": 1}

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state

    def forward(self, x):
        return x * self.state["by"]


def test_an_edit_that_builds_on_a_change_by_hand_needs_that_change_again(tmp_path):
    wb, again = Workbench(build(), X), build(1)
    for model in (wb.model, again):
        OTHER_TENSORS["head"](model)
    wb.slim("head.0", 0.5)
    wb.save(tmp_path)
    with pytest.raises(WorkbenchError, match="make the same change first"):
        restore(tmp_path, build())
    assert_same(restore(tmp_path, again), wb.model)


@pytest.mark.filterwarnings("ignore:.*jit")
def test_a_scripted_model_comes_back_in_its_python_architecture(tmp_path):
    Workbench(torch.jit.script(build().head)).save(tmp_path)
    assert_same(restore(tmp_path, build(1).head), build().head)


def test_a_reparametrization_by_hand_is_refused_until_it_is_made_again(tmp_path):
    wb, again = Workbench(build()), build(1)
    for model in (wb.model, again):
        nn.utils.spectral_norm(model.head[0])
    wb.save(tmp_path)
    with pytest.raises(WorkbenchError, match=r"model lacks 'head\.0\.weight_orig'"):
        restore(tmp_path, build())
    assert_same(restore(tmp_path, again), wb.model)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("normed", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_fresh_weights_under_weight_norm_come_back(tmp_path, normed):
    def original():
        return nn.Sequential(normed(nn.Linear(8, 8)), nn.Linear(8, 2))

    wb = Workbench(original(), X)
    wb.replace("0", "fresh_weights")
    wb.save(tmp_path)
    assert_same(restore(tmp_path, original()), wb.model)


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize(
    "config", ["default_dynamic_qconfig", "per_channel_dynamic_qconfig", "float16_dynamic_qconfig"]
)
def test_a_dynamically_quantized_model_comes_back(tmp_path, config):
    def quantized():
        quantization = torch.ao.quantization
        chosen = dict.fromkeys([nn.Linear, nn.LSTM], getattr(quantization, config))
        return quantization.quantize_dynamic(nn.Sequential(nn.Linear(8, 8), nn.LSTM(8, 4)), chosen)

    Workbench(model := quantized()).save(tmp_path)
    assert torch.equal(restore(tmp_path, quantized())(X[:, None])[0], model(X[:, None])[0])


@pytest.mark.filterwarnings("ignore:.*[Ss]parse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr])
def test_a_sparse_buffer_comes_back(tmp_path, layout):
    def graph():
        model, block = nn.Linear(4, 4), (2, 2) if layout == torch.sparse_bsr else None
        model.register_buffer("edges", torch.randn(4, 4).relu().to_sparse(layout=layout, blocksize=block))
        return model

    Workbench(model := graph()).save(tmp_path)
    edges = restore(tmp_path, graph()).edges
    assert (edges.layout, edges.to_dense().tolist()) == (layout, model.edges.to_dense().tolist())


def test_extra_state_comes_back_or_the_save_is_refused(tmp_path):
    state = {"by": torch.tensor(3.0), 1: (b"\0", [None, 2.5], torch.float16)}
    Workbench(Scaled(state)).save(tmp_path / "a")
    assert restore(tmp_path / "a", Scaled()).state == state
    with pytest.raises(WorkbenchError, match="holds a range"):
        Workbench(Scaled({"by": range(2)})).save(tmp_path / "b")
    assert not (tmp_path / "b").exists()


def test_a_lazy_architecture_takes_the_saved_layers(tmp_path):
    (model := nn.Sequential(nn.LazyLinear(2)))(X)
    Workbench(model).save(tmp_path)
    assert_same(restore(tmp_path, nn.Sequential(nn.LazyLinear(2))), model)


def test_each_layers_mode_comes_back_and_frozen_statistics_remember_theirs(tmp_path):
    def original():
        return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout())

    wb = Workbench(original())
    wb.freeze("1")
    wb.model[2].eval()
    wb.save(tmp_path)
    model = restore(tmp_path, original().eval())
    assert [each.training for each in model.modules()] == [True, True, False, False]
    surgery.unfreeze(model)
    assert model[1].training


@pytest.mark.parametrize(
    ("how", "matcher"),
    [
        ("memory", None),
        ("memory", {"b": r"blocks\.(\d)", "a": "head"}),
        ("memory", len),
        ("stream", None),
        ("paired", len),
    ],
)
def test_rates_and_groups_come_back(tmp_path, how, matcher):
    def groups(wb):
        return [{**group, "params": [each.shape for each in group["params"]]} for group in wb.param_groups()]

    save_file(build().state_dict(), source := tmp_path / "source.safetensors")
    wb = Workbench(build().to("meta"), weights=source) if how == "paired" else Workbench(build())
    wb.set_rates(3e-5, layer_decay=0.5, weight_decay=0.1, matcher=matcher)
    wb.group("blocks.2", name="last", lr=0.25)
    wb.remove("blocks.0")
    apply_to_checkpoint(wb.recipe, source, tmp_path / "out") if how == "stream" else wb.save(tmp_path / "out")
    assert len(groups(wb)) > 3
    assert groups(Workbench(restore(tmp_path / "out", build(1)))) == groups(wb)


@pytest.mark.parametrize("since", ["workbench", "function", "restore", "copy"])
def test_an_adapter_that_was_trained_before_this_workbench_is_among_the_changes(tmp_path, since):
    model = build()
    surgery.add_lora(model, rank=2) if since == "function" else Workbench(model).add_lora(rank=2)
    nudge(model)
    start = build()
    if since == "restore":
        Workbench(model).save(tmp_path / "earlier", changed_only=True)
        model = restore(tmp_path / "earlier", build())
    elif since == "copy":  # which knows nothing of its past
        model = copy.deepcopy(model).requires_grad_()
        surgery.add_lora(start, rank=2)
    Workbench(model).save(tmp_path / "out", changed_only=True)
    assert_same(restore(tmp_path / "out", start), model)
    assert b'"blocks.0.fc.weight"' not in (tmp_path / "out/model.safetensors").read_bytes()


def test_weights_that_were_trained_under_an_earlier_workbench_are_among_the_changes(tmp_path):
    Workbench(model := build()).freeze("blocks.0")
    nudge(model)
    Workbench(model).save(tmp_path, changed_only=True)
    assert_same(restore(tmp_path, build()), model)


@pytest.mark.parametrize("how", ["pruned", "tuned"])
def test_what_shows_surgery_at_first_sight_is_among_the_changes(tmp_path, how):
    model = build()
    if how == "pruned":
        surgery.prune(model, "blocks.0", 0.5)
    else:
        model.requires_grad_(False).blocks[0].requires_grad_()
        nudge(model)
    Workbench(model).save(tmp_path, changed_only=True)
    assert_same(restore(tmp_path, build()), model)
