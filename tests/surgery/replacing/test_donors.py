"""Layers from another model are copied. The user's own new layers are not."""

import pytest
import torch
from torch import nn

from tests.integrations.configs.models import TOKENS, decoder
from workbench import Workbench, WorkbenchError, restore


def network():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))


def values(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("index", [1, 2])
def test_pruning_a_grafted_block_leaves_the_donor_alone(index):
    model, donor = decoder("llama"), decoder("llama", seed=1)
    before, wb = values(donor), Workbench(model, TOKENS)
    report = wb.replace("model.layers.1", donor.model.layers[index])
    torch.testing.assert_close(values(model.model.layers[1]), values(donor.model.layers[index]))
    assert "share" not in str(report)
    assert model.model.layers[1].self_attn.config is model.config
    wb.prune(amount=0.5)
    wb.freeze()
    torch.testing.assert_close(values(donor), before, rtol=0, atol=0)
    assert all(parameter.requires_grad for parameter in donor.parameters())


def test_of_a_wrapper_only_the_borrowed_part_is_copied():
    model, donor, mine = network().double().eval(), network(), nn.Linear(4, 4)
    old, before = model[0], values(donor)
    Workbench(model).replace("0", lambda old: nn.Sequential(old, donor[1], mine))
    assert model[0][0] is old
    assert model[0][2] is mine
    model.train()(torch.randn(3, 4).double())
    torch.testing.assert_close(values(donor), before, rtol=0, atol=0)


def test_a_new_layer_that_the_user_keeps_is_the_one_in_the_model():
    model, kept = network(), nn.ModuleList([nn.Linear(4, 4)])
    trainer = nn.Sequential(model, nn.Linear(4, 2))
    wb = Workbench(model)
    for _ in range(2):
        wb.replace("0", kept[0])
        assert model[0] is kept[0]
        wb.undo()
    wb.replace("2", trainer[1])
    assert model[2] is trainer[1]


@pytest.mark.parametrize("how", ["insert", "insert by a factory", "assemble"])
def test_a_donor_of_a_new_layer_is_left_alone(how):
    donor, wb = network(), Workbench(network().double().eval(), torch.ones(3, 4).double())
    before = values(donor)
    if how == "assemble":
        wb = wb.assemble(["0", donor[0]], share=True)
    else:
        wb.insert(donor[0] if how == "insert" else lambda beside: donor[0], after="0")
    torch.testing.assert_close(wb.model[1].weight, donor[0].weight.double())
    wb.prune(amount=0.5)
    torch.testing.assert_close(values(donor), before, rtol=0, atol=0)
    assert donor[0].training


def test_a_block_like_one_of_the_model_is_restored_without_the_donor(tmp_path):
    wb, donor = Workbench(decoder("llama"), TOKENS), decoder("llama", seed=1)
    wb.replace("model.layers.0", donor.model.layers[2])
    wb.save(tmp_path)
    restored = restore(tmp_path, decoder("llama", seed=2))
    assert torch.equal(restored(TOKENS).logits, wb.model(TOKENS).logits)
    assert restored.model.layers[0].self_attn.config is restored.config

    donor.model.layers[1].mlp.act_fn = nn.Tanh()  # no copy of the model's own blocks would compute this
    wb.replace("model.layers.1", donor.model.layers[1])
    wb.save(tmp_path)
    with pytest.raises(WorkbenchError, match="Pass callables"):
        restore(tmp_path, decoder("llama"))


class ShadowsAMethod(nn.Module):
    def __init__(self):
        super().__init__()
        self.modules = [nn.Linear(2, 2)]

    def forward(self, x):
        return x


@pytest.mark.filterwarnings("ignore:.*jit")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.jit.script(network()),
        lambda: torch.jit.trace(network().eval(), torch.ones(3, 4)),
        ShadowsAMethod,
        lambda: nn.Linear.__new__(nn.Linear),
    ],
    ids=["scripted", "traced", "shadows a method", "never initialized"],
)
def test_an_unrelated_model_in_the_process_makes_no_difference(make):
    unrelated, donor, mine, wb = make(), network(), nn.Linear(4, 2), Workbench(network())
    wb.replace(["0", "2"], {"0": donor[0], "2": mine})
    assert wb.model[2] is mine
    assert wb.model[0] is not donor[0]
    assert torch.equal(wb.model[0].weight, donor[0].weight)
    del unrelated  # alive until here
