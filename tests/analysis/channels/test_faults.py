"""Small inputs on which other tools go wrong."""

import copy
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

from tests.analysis.channels import architectures, oracle
from tests.analysis.channels.networks import Net, conv, images, norm, slim_and_compare
from workbench import Workbench, WorkbenchError, restore


def test_a_channel_concatenated_with_itself_goes_at_both_offsets():
    model = Net(lambda net, x: net.b(torch.cat([y := net.a(x), y], 1)), a=conv(3, 8), b=conv(16, 4))
    before = model.b.weight.detach().clone()
    slim_and_compare(model, images(), "a", indices=[1, 6])
    assert torch.equal(model.b.weight, before[:, [0, 2, 3, 4, 5, 7, 8, 10, 11, 12, 13, 15]])


def test_halves_that_are_multiplied_lose_the_same_positions():
    model = Net(lambda net, x: net.b(torch.mul(*net.a(x).chunk(2, 1))), a=conv(3, 16), b=conv(8, 4))
    kept = slim_and_compare(model, images(), amount=0.25).kept
    halves = kept["b.weight"][1]
    assert len(halves) == 6
    assert kept["a.weight"][0] == halves + [index + 8 for index in halves]


@pytest.mark.parametrize(
    "shuffle",
    [
        nn.ChannelShuffle(4),
        Net(lambda _, x: x.view(len(x), 4, -1, *x.shape[2:]).transpose(1, 2).flatten(1, 2)),
        Net(lambda _, x: x.unflatten(1, (2, x.shape[1] // 2)).transpose(1, 2).reshape(x.shape)),
    ],
)
def test_a_channel_shuffle_is_followed(shuffle):
    model = nn.Sequential(conv(3, 16), nn.ReLU(), shuffle, conv(16, 4))
    slim_and_compare(model, images(), amount=0.25)
    assert model[3].in_channels == 12


def test_a_shuffle_by_a_stored_order_is_locked():
    model = Net(lambda net, x: net.b(net.a(x)[:, net.order]), a=conv(3, 8), b=conv(8, 4), order=torch.randperm(8))
    assert "looked up by index" in Workbench(model, images()).channel_groups()["a"].locked


def test_a_frozen_model_is_cut_and_stays_frozen():
    model = nn.Sequential(conv(3, 8), norm(8), nn.ReLU(), conv(8, 4)).requires_grad_(False)
    slim_and_compare(model, images(), amount=0.5)
    assert model[0].out_channels == 4
    assert not any(parameter.requires_grad for parameter in model.parameters())


def test_a_norm_made_of_buffers_is_cut_too():
    frozen = FrozenBatchNorm2d(8)
    for buffer in frozen.buffers():
        buffer.uniform_(0.5, 1.5)
    model = nn.Sequential(conv(3, 8), frozen, nn.ReLU(), conv(8, 4))
    before = copy.deepcopy(frozen.state_dict())
    slim_and_compare(model, images(), "0", indices=[0, 3])
    for name, buffer in frozen.named_buffers():
        assert torch.equal(buffer, before[name][[1, 2, 4, 5, 6, 7]])


def test_a_conv_with_one_output_is_not_taken_for_depthwise():
    model = nn.Sequential(conv(3, 8), conv(8, 1))
    slim_and_compare(model, images(), amount=0.5)
    assert (model[1].weight.shape, model[1].groups) == ((1, 4, 3, 3), 1)


def test_grouped_query_attention_offers_only_legal_counts_and_generates():
    sizes = {"hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 2}
    model, inputs = architectures.from_transformers("llama", **sizes)
    original, wb = copy.deepcopy(model), Workbench(model, inputs)
    group = wb.channel_groups()["model.layers.0.self_attn"]
    assert (group.kind, group.size) == ("key/value groups", 2)
    assert "no group has a whole unit" in wb.slim(group, 1 / 6).summary

    report = wb.slim(group, 0.5)
    attention = model.model.layers[0].self_attn
    assert (attention.q_proj.out_features, attention.k_proj.out_features) == (3 * 16, 1 * 16)
    expected = oracle.generated(oracle.zeroed(original, report.kept), inputs["input_ids"])
    for use_cache in (True, False):
        torch.testing.assert_close(oracle.generated(model, inputs["input_ids"], use_cache=use_cache), expected)


@pytest.mark.parametrize("shared", [1, 2])
@pytest.mark.parametrize("example_is_padded", [False, True])
def test_a_cut_of_shared_heads_holds_with_and_without_padding(shared, example_is_padded):
    model, inputs = architectures.from_transformers("llama", num_attention_heads=4, num_key_value_heads=shared)
    padded = inputs | {"attention_mask": (torch.arange(12) >= torch.tensor([[0], [3]])).long()}
    original = copy.deepcopy(model)
    report = Workbench(model, padded if example_is_padded else inputs).slim("model.layers.0.self_attn", 0.5)
    assert list(report.sizes.values()) == [(4, 2) if shared == 1 else (2, 1)]
    for each in (inputs, padded):  # a mask sends attention down another path
        assert oracle.distance(model, oracle.zeroed(original, report.kept), each) < 1e-5


def test_an_attached_adam_is_cut_alike_while_the_last_loss_is_alive():
    model, (x,) = nn.Sequential(conv(3, 8), norm(8), nn.ReLU(), conv(8, 4)), images()
    wb, optimizer = Workbench(model, x), torch.optim.Adam(model.parameters(), 1e-2)
    wb.attach(optimizer)

    def step():
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        optimizer.step()
        return loss

    last_loss = step()
    moments = copy.deepcopy(optimizer.state[model[3].weight])
    wb.slim("0", indices=[2, 5])
    for name in ("exp_avg", "exp_avg_sq"):
        assert torch.equal(optimizer.state[model[3].weight][name], moments[name][:, [0, 1, 3, 4, 6, 7]])
    losses = [step().item() for _ in range(10)]
    assert losses[-1] < min(losses[0], last_loss.item())


def attention(name, kind=int):
    def run(net, x):
        q, k, v = net.qkv(x).view(*x.shape[:2], 3, getattr(net, name), 8).permute(2, 0, 3, 1, 4)
        return net.out(nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))

    return Net(run, qkv=nn.Linear(32, kind(96)), out=nn.Linear(kind(32), 2), **{name: kind(4)})


@pytest.mark.parametrize(("name", "kind"), [("heads", np.int64), ("_heads", int)])
def test_sizes_from_numpy_or_under_a_private_name_are_cut_restored_and_undone(name, kind, tmp_path):
    wb = Workbench(model := attention(name, kind), x := torch.randn(2, 5, 32))
    wb.slim(amount=0.5)
    assert (getattr(model, name), model.qkv.out_features, model.out.in_features) == (2, 48, 16)
    wb.save(tmp_path / "saved")
    assert torch.equal(restore(tmp_path / "saved", attention(name, kind))(x), model(x))
    wb.undo()
    assert (getattr(model, name), type(model.out.in_features)) == (4, kind)


def test_a_named_tuple_of_sizes_does_not_stop_a_cut():
    widths = namedtuple("Widths", "first second")(8, 8)
    model = Net(lambda net, x: net.b(net.a(x)), a=conv(3, 8), b=conv(8, 4), widths=widths)
    assert slim_and_compare(model, images(side=6), amount=0.5).sizes == {"a": (8, 4)}


@pytest.mark.parametrize("layout", [(4, 6), (24, 1), (24,)])
def test_a_subclass_with_its_weight_in_another_layout_keeps_its_own_sizes(layout):
    class Packed(nn.Linear):
        def forward(self, x):
            return x @ self.weight.view(self.in_features, self.out_features) + self.bias

    model = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 4), Packed(4, 6))
    model[3].weight = nn.Parameter(torch.randn(layout))
    slim_and_compare(model, (torch.randn(2, 3),), "0", amount=0.5)
    assert (model[0].out_features, model[3].in_features, model[3].out_features) == (8, 4, 6)


def test_heads_whose_size_is_computed_from_the_width_go_together_with_that_width():
    def attend(net, x):
        q, k, v = (
            t.view(*x.shape[:2], net.n_head, x.shape[2] // net.n_head).transpose(1, 2) for t in net.qkv(x).chunk(3, 2)
        )
        return net.out(nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(x.shape))

    heads = Net(attend, qkv=nn.Linear(32, 96), out=nn.Linear(32, 32), n_head=4)
    block = Net(lambda net, x: x + net.attn(net.norm(x)), norm=nn.LayerNorm(32), attn=heads)
    wb = Workbench(nn.Sequential(nn.Embedding(10, 32), block, nn.Linear(32, 10)), torch.randint(10, (2, 5)))
    with pytest.raises(WorkbenchError, match="heads × head size = width"):
        wb.slim("1.attn", amount=0.25, only="heads")
    assert wb.slim(amount=0.25, inexact=True).sizes == {"0": (32, 24), "1.attn": (4, 3)}
    assert heads.n_head == 3


def test_settings_about_a_cache_are_not_emptied_as_a_cache_is():
    model = Net(lambda net, x: net.b(net.a(x)) * net.cache_options["scale"], a=conv(3, 8), b=conv(8, 4))
    model.cache_options = model.a.cache_options = {"scale": 2}
    slim_and_compare(model, images(), amount=0.5)
    assert model.a.cache_options == {"scale": 2}


def test_a_slimmed_autoencoder_still_fits_the_latents_of_the_original():
    class Autoencoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = nn.Sequential(conv(3, 8), conv(8, 8)), nn.Sequential(conv(4, 8), conv(8, 3))

        def encode(self, x):
            return self.encoder(x).chunk(2, 1)

        def decode(self, z):
            return self.decoder(z)

        def forward(self, x):
            mean, log_deviation = self.encode(x)
            return self.decode(z=mean + log_deviation.exp())

    model, (x,) = Autoencoder(), images()
    latent = model.encode(x)[0]
    assert Workbench(model, x).slim(amount=0.5).sizes == {"encoder.0": (8, 4), "decoder.0": (8, 4)}
    assert model.encode(x)[0].shape == latent.shape
    assert model.decode(latent).shape == x.shape
    assert "encode" not in vars(model)
