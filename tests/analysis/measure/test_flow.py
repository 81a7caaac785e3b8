"""`wb.flow()` and `wb.profile()`."""

import math

import pytest
import torch
import torchvision
from torch import fx, nn

from tests.accelerator import ACCELERATOR
from tests.models import convnet, gpt2, images, mlp, rows, snapshot, tokens
from workbench import Workbench, WorkbenchError
from workbench.analysis.measure import profile


class Custom(nn.Module):
    def __init__(self, code, **layers):
        super().__init__()
        self.code = code
        for name, layer in (layers or {name: nn.Linear(8, 8) for name in "abc"}).items():
            self.add_module(name, layer)

    def forward(self, x):
        return self.code(self, x)


def feeds(model, inputs=None):
    return Workbench(model, rows() if inputs is None else inputs).flow()["inputs"].to_dict()


def upstream(flow):
    found = {}
    for name, inputs in flow["inputs"].items():
        found[name] = set(inputs).union(*(found[each] for each in inputs))
    return found


@pytest.mark.parametrize("name", ["resnet18", "squeezenet1_1"])
def test_the_graph_is_the_one_that_fx_traces(name):
    with torch.device("meta"):
        model = torchvision.models.get_model(name).eval()
    nodes = list(fx.symbolic_trace(model).graph.nodes)
    flow = Workbench(model, torch.randn(1, 3, 64, 64)).flow()
    assert len(flow) == len(nodes)
    for node, (_, call) in zip(nodes, flow.iterrows(), strict=True):
        assert node.op != "call_module" or call["layer"] == node.target
        assert set(call["inputs"]) == {flow.index[nodes.index(each)] for each in node.all_input_nodes}


def test_a_shared_layer_has_a_row_for_each_call():
    assert feeds(Custom(lambda m, x: 1 - m.a(m.b(m.a(x))))) == {
        "input": [],
        "a": ["input"],
        "b": ["a"],
        "a#2": ["b"],
        "sub()": ["a#2"],
        "output": ["sub()"],
    }
    layer = nn.Linear(8, 8)
    assert feeds(nn.Sequential(layer, layer)) == {"input": [], "0": ["input"], "1": ["0"], "output": ["1"]}


def test_a_write_through_a_view_feeds_those_who_read_that_part():
    def code(m, x):
        whole = m.a(x)
        left, right = whole.chunk(2, dim=1)
        left += m.b(x)[:, :4]
        return {"whole": whole, "parts": (left, [right])}

    found = feeds(Custom(code))
    assert found["add()"] == ["chunk()", "getitem()"]
    assert found["output[whole]"] == ["a", "add()"]
    assert found["output[parts.0]"] == ["add()"]
    assert found["output[parts.1.0]"] == ["chunk()"]


def test_filling_a_tensor_and_out_arguments():
    def code(m, x):
        filled, other = torch.zeros_like(x), x.new_empty(x.shape)
        filled[:3] = m.a(x)[:3]
        torch.mul(m.b(x), 2, out=other)
        return m.c(filled), other.data

    found = feeds(Custom(code))
    assert found["zeros_like()"] == []
    assert found["setitem()"] == ["zeros_like()", "getitem()"]
    assert found["c"] == ["setitem()"]
    assert "mul()" in upstream(Workbench(Custom(code), rows()).flow())["output[1]"]


def test_a_layer_that_passes_its_input_on_feeds_only_its_own_branch():
    model = Custom(lambda m, x: m.skip(x) + m.a(x), skip=nn.Identity(), a=nn.Linear(8, 8))
    assert feeds(model)["a"] == ["input"]
    assert feeds(model)["add()"] == ["skip", "a"]


def test_adapters_and_scripts_are_one_call():
    wb = Workbench(mlp(), rows())
    plain = wb.flow()
    wb.add_lora("kind:linear", rank=2)
    assert wb.flow()["inputs"].to_dict() == plain["inputs"].to_dict()
    assert wb.flow().loc["0", "macs"] == 6 * (8 * 16 + 8 * 2 + 2 * 16)
    assert feeds(nn.Sequential(torch.jit.script(mlp()), nn.Tanh()))["1"] == ["0"]
    assert "input" in upstream(Workbench(torch.jit.script(mlp()), rows()).flow())["output"]


def tiny_unet():
    from diffusers import UNet2DModel

    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("UpBlock2D",) * 2}
    model = UNet2DModel(8, block_out_channels=(8, 8), layers_per_block=1, norm_num_groups=2, **blocks)
    return model.eval(), (torch.randn(1, 3, 8, 8), torch.tensor([3]))


@pytest.mark.parametrize("make", [lambda: (gpt2(), (tokens(),)), tiny_unet])
def test_a_layer_is_upstream_of_just_those_that_autograd_says(make):
    model, inputs = make()
    flow = Workbench(model, inputs).flow()
    ours, outputs = upstream(flow), {}
    layers = {path: each for path, each in model.named_modules() if path in flow.index and hasattr(each, "bias")}
    layers = {path: each for path, each in layers.items() if each.bias is not None}
    for path, layer in layers.items():
        layer.register_forward_hook(lambda _, __, output, path=path: outputs.update({path: output.clone()}))
    model(*inputs)
    assert len(outputs) > 10
    for path, output in outputs.items():
        biases = [each.bias for each in layers.values()]
        gradients = torch.autograd.grad(output.sum(), biases, allow_unused=True, retain_graph=True)
        theirs = {name for name, gradient in zip(layers, gradients, strict=True) if gradient is not None}
        assert ours[path] & set(layers) == theirs - {path}


def test_costs_add_up_and_nothing_changes():
    wb = Workbench(convnet().train(), images())
    before, state = snapshot(wb.model), torch.get_rng_state()
    with torch.inference_mode():
        flow, table = wb.flow(), wb.profile(runs=1)
    assert snapshot(wb.model) == before
    assert torch.equal(torch.get_rng_state(), state)
    assert flow["macs"].sum() == wb.layers().loc["", "macs"]
    assert table.loc["", "seconds"] == pytest.approx(table["own_seconds"].sum())
    assert table.loc["blocks.0", "activation_bytes"] == 4 * (4 * 6 * 6) * (3 * 12 + 2 * 8)
    assert table.loc["drop", ["activation_bytes", "output_bytes"]].tolist() == [0, 4 * 4 * 8]
    assert list(wb.profile("stem", runs=1).index) == ["stem", "stem.0", "stem.1", "stem.2"]
    assert list(wb.flow("blocks.1").index)[-2:] == ["blocks.1.conv2", "blocks.1.add()"]


def test_time_goes_to_the_layer_that_takes_it(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(profile, "perf_counter", lambda: now[0])

    def taking(seconds):
        return Custom(lambda m, x: now.__setitem__(0, now[0] + seconds) or x.relu_(), unused=nn.Tanh())

    inner = Custom(lambda m, x: m.slow(m.quick(m.slow(x))), quick=taking(1), slow=taking(10))
    table = Workbench(nn.Sequential(inner, taking(100)), rows()).profile(runs=3)
    assert table["seconds"].to_dict() == {"": 121, "0": 21, "0.slow": 20, "0.quick": 1, "1": 100}
    assert list(table.index) == ["", "0", "0.slow", "0.quick", "1"]
    assert table["calls"].tolist() == [1, 1, 2, 1, 1]
    assert not table["activation_bytes"].any()  # all is in place


def test_the_meta_device_has_bytes_and_no_time():
    table = Workbench(mlp().to("meta"), rows()).profile()
    assert table.loc["0", "activation_bytes"] == 6 * 16 * 4
    assert math.isnan(table.loc["0", "seconds"])


@pytest.mark.accelerator
def test_the_clock_waits_for_the_accelerator(monkeypatch):
    waits = []
    monkeypatch.setattr(torch.accelerator, "synchronize", waits.append)
    table = Workbench(mlp().to(ACCELERATOR), rows()).profile(runs=1)
    assert table.loc["0", "activation_bytes"] == 6 * 16 * 4
    assert len(waits) >= 2 * 5
    assert {device.type for device in waits} == {ACCELERATOR}


def test_errors_name_the_cause():
    with pytest.raises(WorkbenchError, match="needs example inputs"):
        Workbench(mlp()).flow()
    wb = Workbench(mlp(), rows())
    with pytest.raises(WorkbenchError, match="runs"):
        wb.profile(runs=0)
    wb.model[2].forward = lambda x: 1 / 0
    with pytest.raises(WorkbenchError, match=r"in layer '2' \(ZeroDivisionError"):
        wb.flow()
