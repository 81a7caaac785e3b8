"""One small network for each kind of operator, with the widths that a quarter's cut must leave."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torchvision.ops import DeformConv2d

from tests.analysis.channels import oracle
from tests.analysis.channels.networks import Net, conv, images, norm, slim_and_compare
from workbench import Workbench, WorkbenchError
from workbench.analysis.channels.listing import channel_groups
from workbench.surgery.slimming.edit import slim


def between(middle, width=16):
    return Net(lambda net, x: net.b(net.middle(net.a(x))), a=conv(3, 16), middle=middle, b=conv(width, 4))


def through(function, width=16, **parts):
    return between(Net(function, **parts), width)


EXACT = {
    "depthwise": lambda: between(conv(16, 16, groups=16)),
    "depthwise with a multiplier": lambda: between(conv(16, 32, groups=16), 32),
    "grouped": lambda: between(conv(16, 16, groups=4)),
    "transposed": lambda: between(nn.ConvTranspose2d(16, 8, 2, 2), 8),
    "transposed and grouped": lambda: between(nn.ConvTranspose2d(16, 8, 2, 2, groups=2), 8),
    "transposed and depthwise": lambda: between(nn.ConvTranspose2d(16, 16, 2, 2, groups=16)),
    "weight norm": lambda: between(parametrizations.weight_norm(conv(16, 16), dim=None)),
    "spectral norm": lambda: between(parametrizations.spectral_norm(conv(16, 16))),
    "RReLU": lambda: between(nn.RReLU()),
    "fractional pooling": lambda: between(nn.FractionalMaxPool2d(2, 7)),
    "distances to prototypes": lambda: through(
        lambda net, x: torch.cdist(x.mean((2, 3)), net.w)[..., None, None], 5, w=nn.Parameter(torch.randn(5, 16))
    ),
    "PReLU": lambda: between(nn.PReLU(16)),
    "instance norm": lambda: between(nn.InstanceNorm2d(16, affine=True)),
    "instance norm with nothing of its own": lambda: between(nn.InstanceNorm2d(16)),
    "a GroupNorm of single channels": lambda: between(nn.GroupNorm(16, 16)),
    "pixel shuffle": lambda: between(nn.PixelShuffle(2), 4),
    "pixel unshuffle": lambda: between(nn.PixelUnshuffle(2), 64),
    "maxout": lambda: through(lambda _, x: x.unflatten(1, (-1, 2)).max(2)[0], 8),
    "deformable": lambda: through(
        lambda net, x: net.c(x, net.offsets(x)), c=DeformConv2d(16, 16, 3, padding=1), offsets=conv(16, 18)
    ),
    "bilinear": lambda: through(
        lambda net, x: net.c(x.mean((2, 3)), x.amax((2, 3)))[..., None, None], c=nn.Bilinear(16, 16, 16)
    ),
    "a sparse matrix": lambda: through(
        lambda _, x: torch.sparse.mm(torch.eye(len(x)).to_sparse(), x.mean((2, 3)))[..., None, None]
    ),
    "GLU": lambda: between(nn.GLU(1), 8),
    "resizing and padding": lambda: between(
        nn.Sequential(nn.Upsample(scale_factor=2, mode="bilinear"), nn.ReflectionPad2d(1), nn.MaxPool2d(2))
    ),
    "a gate": lambda: through(
        lambda net, x: x * net.fc(x.mean((2, 3))).sigmoid()[..., None, None], fc=nn.Linear(16, 16)
    ),
    "one layer used twice": lambda: through(lambda net, x: net.c(net.c(x).relu()), c=conv(16, 16)),
    "a bare parameter": lambda: through(lambda net, x: x * net.gain, gain=nn.Parameter(torch.randn(16, 1, 1))),
    "einsum": lambda: through(
        lambda net, x: torch.einsum("bchw,dc->bdhw", x, net.w), 8, w=nn.Parameter(torch.randn(8, 16))
    ),
    "a functional depthwise conv": lambda: through(
        lambda net, x: F.conv2d(x, net.w, groups=net.channels), w=nn.Parameter(torch.randn(16, 1, 3, 3)), channels=16
    ),
    "a split by stored sizes": lambda: through(lambda net, x: torch.cat(x.split(net.sizes, 1)[::-1], 1), sizes=[4, 12]),
    "an in-place residual": lambda: through(lambda net, x: net.c(x).add_(x), c=conv(16, 16)),
    "flattening": lambda: Net(lambda net, x: net.b(net.a(x).flatten(1)), a=conv(3, 16), b=nn.Linear(16 * 64, 4)),
    "a stored flat size": lambda: Net(
        lambda net, x: net.b(net.a(x).view(-1, net.flat)), a=conv(3, 16), b=nn.Linear(1024, 4), flat=1024
    ),
    "unflattening": lambda: Net(
        lambda net, x: net.b(net.shape(net.fc(net.a(x).mean((2, 3))))),
        a=conv(3, 16),
        fc=nn.Linear(16, 8 * 4),
        shape=nn.Unflatten(1, (8, 2, 2)),
        b=conv(8, 4),
    ),
}


@pytest.mark.parametrize("kind", EXACT)
def test_the_cut_equals_the_zeroed_model(kind):
    model = EXACT[kind]()
    slim_and_compare(model, images(), amount=0.25)
    assert model.a.out_channels == len(model.a.weight) == 12


INEXACT = {
    "GroupNorm": (lambda: between(nn.GroupNorm(4, 16)), lambda x: F.group_norm(x, 4)),
    "LayerNorm": (
        lambda: through(lambda net, x: net.norm(x.movedim(1, -1)).movedim(-1, 1), norm=nn.LayerNorm(16)),
        lambda x: F.layer_norm(x.movedim(1, -1), [12]).movedim(-1, 1),
    ),
    "RMS norm": (
        lambda: through(lambda net, x: net.norm(x.movedim(1, -1)).movedim(-1, 1), norm=nn.RMSNorm(16)),
        lambda x: F.rms_norm(x.movedim(1, -1), [12]).movedim(-1, 1),
    ),
    "a maximum": (lambda: through(lambda _, x: x * x.max(1, True)[0]), lambda x: x * x.amax(1, True)),
    "softmax": (lambda: between(nn.Softmax(1)), lambda x: x.softmax(1)),
}


@pytest.mark.parametrize("kind", INEXACT)
def test_a_width_that_crosses_a_norm_needs_inexact(kind):
    build, normalize = INEXACT[kind]
    model, (x,) = build(), images()
    a, b = copy.deepcopy((model.a, model.b))
    with pytest.raises(WorkbenchError, match="inexact=True"):
        slim(model, x, amount=0.25)
    report = slim(model, x, amount=0.25, inexact=True)
    kept = report.kept["a.weight"][0]
    assert "permutation" in report.checks
    torch.testing.assert_close(model(x), F.conv2d(normalize(a(x)[:, kept]), b.weight[:, kept], b.bias, padding=1))


LOCKED = {
    "a literal size": (lambda: through(lambda _, x: x.reshape(-1, 16, 8, 8)), "takes its size for granted"),
    "the place of a maximum": (lambda: through(lambda _, x: x * x.max(1, True)[1]), "positions in it are used"),
    "a roll": (lambda: through(lambda _, x: x.roll(1, 1)), "order matters"),
    "a running sum": (lambda: through(lambda _, x: x.cumsum(1)), "order matters"),
    "a window over channels": (lambda: between(nn.LocalResponseNorm(3)), "in 'middle'"),
    "a tensor that is no buffer": (
        lambda: through(lambda net, x: x * net.gain, gain=torch.randn(16, 1, 1)),
        "fixed size",
    ),
    "an unknown operator": (lambda: through(lambda _, x: torch.renorm(x, 2, 1, 1.0)), "'renorm'"),
    "a scale taken from the width": (lambda: through(lambda _, x: x / x.shape[1]), "differs from the zeroed model"),
    "a trip through NumPy": (lambda: through(lambda _, x: torch.from_numpy(x.detach().numpy())), ""),
}


@pytest.mark.parametrize("kind", LOCKED)
def test_what_cannot_be_cut_is_locked_with_a_reason(kind):
    build, reason = LOCKED[kind]
    model = build()
    before = oracle.state(model)
    assert reason in channel_groups(model, images())["a"].locked
    with pytest.raises(WorkbenchError, match=reason or "locked"):
        slim(model, images(), "a", 0.25)
    assert oracle.state(model) == before


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.LSTM(16, 24, batch_first=True),
        lambda: nn.LSTM(16, 12, num_layers=2, bidirectional=True, batch_first=True),
        lambda: nn.GRU(16, 24, num_layers=2, batch_first=True),
        lambda: nn.RNN(16, 24, batch_first=True),
    ],
)
def test_recurrent_layers_lose_hidden_units(build):
    rnn = build()
    model = Net(lambda net, x: net.b(net.rnn(net.a(x))[0]), a=nn.Embedding(50, 16), rnn=rnn, b=nn.Linear(24, 4))
    slim_and_compare(model, (torch.randint(3, 50, (2, 5)),), amount=0.25)
    assert (rnn.input_size, model.b.in_features) == (12, 18)


def test_a_branch_that_only_runs_in_training_is_cut_too():
    model = Net(
        lambda net, x: (net.b(y := net.a(x)), *([net.auxiliary(y)] if net.training else [])),
        a=conv(3, 16),
        b=conv(16, 4),
        auxiliary=nn.Sequential(conv(16, 8), norm(8), conv(8, 2)),
    )
    slim_and_compare(model, images(), amount=0.25)
    assert model.auxiliary[0].weight.shape[:2] == (6, 12)


def test_an_idle_expert_does_not_lock_the_inside_of_the_others():
    experts = nn.ModuleList(nn.Sequential(conv(3, 16), nn.ReLU(), conv(16, 3)) for _ in range(2))
    model = Net(lambda net, x: net.experts[int(len(x) > 2)](x), experts=experts)
    slim_and_compare(model, images(), amount=0.25)
    assert [expert[0].out_channels for expert in experts] == [12, 16]


def test_a_scripted_part_is_locked_and_the_rest_is_cut():
    with warnings.catch_warnings(action="ignore"):
        scripted = torch.jit.script(nn.Sequential(nn.ReLU(), norm(16), conv(16, 16)))
    model = nn.Sequential(conv(3, 16), scripted, nn.ReLU(), conv(16, 16), nn.ReLU(), conv(16, 4))
    report = slim_and_compare(model, images(), amount=0.25)
    assert model[3].out_channels == 12
    assert "0" in report.skipped
    assert "TorchScript" in report.skipped["1.2"]


def test_what_an_idle_branch_may_read_is_left_alone():
    model = Net(
        lambda net, x: (net.usual if len(x) < 3 else net.rare)(net.stem(x)),
        stem=nn.Sequential(conv(3, 8), conv(8, 16)),
        usual=conv(16, 4),
        rare=conv(16, 4),
    )
    report = slim_and_compare(model, images(), amount=0.25)
    assert list(report.sizes) == ["stem.0"]
    assert "'rare.weight' was not used" in report.skipped["stem.1"]


@pytest.mark.parametrize("wrap", [parametrizations.weight_norm, nn.utils.spectral_norm])
def test_a_layer_with_a_normalized_weight_loses_inputs(wrap):
    model, (x,) = nn.Sequential(conv(3, 16), wrap(conv(16, 4))).eval(), images()
    original = copy.deepcopy(model)
    report = slim(model, x, amount=0.25)
    assert model[1].in_channels == 12
    assert oracle.distance(model, oracle.zeroed(original, report.kept), images()) < 1e-5


def test_a_model_whose_output_shapes_depend_on_values_is_cut():
    model = Net(lambda net, x: (y := net.b(net.a(x)))[y > 0], a=conv(3, 16), b=conv(16, 4))
    slim_and_compare(model, images(), amount=0.5)
    assert model.a.out_channels == 8


def test_zero_weights_do_not_hide_a_wrong_cut():
    model = through(lambda _, x: x / x.shape[1])
    nn.init.zeros_(model.b.weight)
    with pytest.raises(WorkbenchError, match="differs from the zeroed model"):
        slim(model, images(), amount=0.25)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_other_dtypes_and_memory_formats_are_kept(dtype):
    model = nn.Sequential(conv(3, 16), norm(16), nn.ReLU(), conv(16, 4)).to(dtype, memory_format=torch.channels_last)
    before = model[3].weight.detach().clone()
    report = slim(model, images()[0].to(dtype), amount=0.25)
    assert torch.equal(model[3].weight, before[:, report.kept["3.weight"][1]])
    assert model[3].weight.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("options", [{}, {"kdim": 12, "vdim": 20}, {"add_bias_kv": True, "add_zero_attn": True}])
@pytest.mark.parametrize("batch_first", [True, False])
def test_pytorchs_attention_loses_heads(options, batch_first):
    attention = nn.MultiheadAttention(32, 8, batch_first=batch_first, **options).eval()
    model = Net(lambda net, *qkv: net.attention(*qkv, need_weights=False)[0], attention=attention)
    inputs = tuple(torch.randn(5, 5, width) for width in (32, attention.kdim, attention.vdim))
    original, names = copy.deepcopy(model), list(model.state_dict())
    report = slim(model, inputs, amount=0.25)
    assert (attention.num_heads, list(model.state_dict())) == (6, names)
    masks = {"key_padding_mask": torch.eye(5, dtype=torch.bool).roll(1, 1), "attn_mask": torch.rand(5, 5) > 2}
    expected = oracle.zeroed(original, report.kept).attention(*inputs, **masks)[0]
    torch.testing.assert_close(attention(*inputs, **masks)[0], expected)


@pytest.mark.parametrize(
    ("use", "is_exact"),
    [(lambda y, weights: y, True), (lambda y, weights: (y, weights), False), (lambda y, weights: weights @ y, False)],
    ids=["dropped", "returned", "used"],
)
def test_the_mean_over_heads_that_pytorchs_attention_takes_matters_only_if_it_is_used(use, is_exact):
    attention, x = nn.MultiheadAttention(32, 8, batch_first=True), torch.randn(2, 5, 32)
    model = Net(lambda net, x: use(*net.attention(x, x, x)), attention=attention).eval()
    original = copy.deepcopy(model)
    if is_exact:
        report = slim(model, x, amount=0.25, only="heads")
        torch.testing.assert_close(model(x), oracle.zeroed(original, report.kept)(x))
    else:
        with pytest.raises(WorkbenchError, match="inexact=True"):
            slim(model, x, amount=0.25)
        slim(model, x, amount=0.25, inexact=True)
    assert attention.num_heads == 6


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.TransformerEncoderLayer(32, 8, 64, batch_first=True), (2, 5, 32)),
        (lambda: between(nn.Sequential(nn.BatchNorm2d(16), nn.ReLU())), (2, 3, 8, 8)),
    ],
    ids=["attention", "convolution"],
)
def test_a_model_that_was_made_in_inference_mode_is_cut_like_any_other(make, shape):
    model, x = make().eval(), torch.randn(shape)
    with torch.inference_mode():
        other = copy.deepcopy(model)
        found = slim(other, x.clone(), amount=0.25)
    assert found.kept.keys() == slim(model, x, amount=0.25).kept.keys()
    torch.testing.assert_close(other.state_dict(), model.state_dict())


def test_pytorchs_transformer_still_runs_on_its_fast_path_and_undo_brings_the_class_back():
    layer = nn.TransformerEncoderLayer(32, 8, 64, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 5, 32)
    original, wb = copy.deepcopy(model), Workbench(model, x)
    report = wb.slim(amount=0.25)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        actual, expected = (m(x, src_key_padding_mask=padding) for m in (model, oracle.zeroed(original, report.kept)))
    torch.testing.assert_close(actual[~padding], expected[~padding])
    assert model.layers[1].self_attn.num_heads == 6
    wb.undo()
    assert oracle.state(model) == oracle.state(original)
