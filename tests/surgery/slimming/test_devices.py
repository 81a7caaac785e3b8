"""Models with no weights, on a GPU, and spread over devices."""

import copy

import pytest
import torch
from torch import nn

from tests.accelerator import ACCELERATOR
from tests.analysis.channels import oracle
from tests.analysis.channels.networks import Net, conv, images
from tests.zoo import ZOO
from workbench import Workbench, WorkbenchError
from workbench.analysis.channels.listing import channel_groups
from workbench.surgery.slimming.edit import slim
from workbench.surgery.slimming.resizing import resize_to


def shapes(model):
    return {name: tensor.shape for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize(
    ("name", "block"),
    [("hf_llama", "model.layers.1"), ("hf_bert", "bert.encoder.layer.0"), ("tv_resnet18", "layer2.1")],
)
def test_a_model_without_weights_is_planned_like_one_with_them(name, block):
    model, inputs = ZOO[name]()
    real, weightless = Workbench(model, inputs), Workbench(copy.deepcopy(model).to("meta"), inputs)
    assert dict(weightless.channel_groups()) == dict(real.channel_groups())
    report = weightless.remove(block)
    assert report.result == real.remove(block).result
    assert "without weights" in report.summary

    chosen = real.slim(amount=0.5)
    planned = weightless.slim(indices=chosen.removed)
    assert (planned.kept, planned.checks) == (chosen.kept, ["shapes"])
    assert planned.result["config"] == chosen.result["config"]
    assert shapes(weightless.model) == shapes(model)


def test_the_default_device_is_not_where_the_checks_draw_their_noise():
    model, other = (nn.Sequential(conv(3, 8), nn.BatchNorm2d(8), conv(8, 2)) for _ in range(2))
    inputs = images()
    with torch.device("meta"):  # as after torch.set_default_device("cuda"), where a CPU generator cannot draw
        slim(model, inputs, amount=0.5)
        resize_to(other, shapes(model))
    assert model[1].num_features == other[1].num_features == 4


def test_offloaded_weights_are_named():
    def run(net, x):
        return net.b(torch.conv2d(x, torch.ones(net.a.weight.shape)))

    model = Net(run, b=conv(8, 2), a=conv(3, 8, device="meta"))
    with pytest.raises(WorkbenchError, match=r"'a.weight' is on the meta device"):
        channel_groups(model, images())


def test_the_fused_recurrent_cell_of_a_gpu_is_followed():
    def run(net, x):
        state = x.new_zeros(len(x), net.hidden)
        return net.b(torch.ops.aten._thnn_fused_lstm_cell(net.a(x), net.again(state), state, net.bias, net.bias)[0])

    with torch.device("meta"):
        model = Net(run, hidden=8, a=nn.Linear(3, 32), again=nn.Linear(8, 32), b=nn.Linear(8, 2))
        model.bias = nn.Parameter(torch.zeros(32))
    kept = Workbench(model, torch.zeros(2, 3)).slim("a", indices=[0, 5]).kept
    assert kept["a.weight"][0] == [index for index in range(32) if index % 8 not in (0, 5)]


@pytest.mark.accelerator
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["tv_resnet18", "tv_mobilenet_v2", "tv_vit", "hf_llama", "hf_gpt2", "hf_t5"])
def test_a_gpu_gives_the_cut_that_the_cpu_gives(name, dtype):
    model, inputs = ZOO[name]()
    on_gpu = copy.deepcopy(model).to(ACCELERATOR, dtype)
    expected = Workbench(model, inputs).slim(amount=0.25, inexact=True)
    typed = inputs if isinstance(inputs, dict) else tuple(value.to(dtype) for value in inputs)
    wb = Workbench(on_gpu, typed)
    assert wb.slim(amount=0.25, inexact=True).sizes == expected.sizes
    assert {tensor.device.type for tensor in on_gpu.state_dict().values()} == {ACCELERATOR}
    wb.undo()
    wb.slim(indices=expected.removed, inexact=True)
    for key, value in model.state_dict().items():
        assert torch.equal(on_gpu.state_dict()[key].cpu(), value.to(dtype) if value.is_floating_point() else value)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_on_a_gpu_loses_hidden_units(kind):
    model = Net(lambda net, x: net.b(net.rnn(x)[0]), rnn=kind(8, 16, 2), b=nn.Linear(16, 2)).to(ACCELERATOR).eval()
    original, x = copy.deepcopy(model), torch.randn(5, 2, 8, device=ACCELERATOR)
    report = Workbench(model, x).slim(amount=0.25)
    assert model.rnn.hidden_size == 12
    assert oracle.distance(model, oracle.zeroed(original, report.kept), (x,)) < 5e-3


@pytest.mark.accelerator
def test_a_model_spread_over_devices_keeps_each_tensor_where_it_is():
    model, inputs = ZOO["hf_llama"]()
    original = copy.deepcopy(model)
    block = model.model.layers[2].to(ACCELERATOR)
    block.register_forward_pre_hook(
        lambda _, *given: torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.to(ACCELERATOR), given),
        with_kwargs=True,
    )
    block.register_forward_hook(lambda _, args, output: output.cpu())
    wb = Workbench(model, inputs)
    report = wb.slim(amount=0.5)
    assert report.result["from_pretrained"]
    assert oracle.distance(model, oracle.zeroed(original, report.kept), inputs) < 5e-3
    assert wb.remove("model.layers.0").result["from_pretrained"]
    assert all((not p.is_cpu) == name.startswith("model.layers.1.") for name, p in model.named_parameters())
