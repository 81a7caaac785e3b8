"""`kind:hidden_matrix` is what lies between the stems and the heads, and Muon takes it as it is."""

import re

import pytest
import torch
from torch import nn

from tests import mixtures
from tests.zoo import ZOO
from workbench import Workbench, WorkbenchError


def hidden(model, inputs=None):
    return list(Workbench(model, inputs).select("kind:hidden_matrix").parameters)


def matrices(model, pattern):
    return [name for name, each in model.named_parameters() if each.ndim == 2 and re.search(pattern, name)]


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("tv_vit", r"encoder_layer_"),
        ("hf_gpt2", r"\.h\."),
        ("hf_t5", r"block(?!.*relative_attention_bias)"),
        ("hf_whisper", r"\.layers\."),
        ("hf_clip", r"\.layers\."),
    ],
)
def test_in_a_transformer_they_are_the_matrices_of_its_blocks(name, pattern):
    model, inputs = ZOO[name]()
    assert hidden(model, inputs) == hidden(model) == matrices(model, pattern)
    torch.optim.Muon(Workbench(model, inputs).param_groups("kind:hidden_matrix"))


@pytest.mark.parametrize("family", mixtures.FAMILIES)
def test_routers_and_stacks_are_left_out_and_a_bare_backbone_keeps_its_last_block(family):
    model = mixtures.language_model(family).model
    assert hidden(model, mixtures.tokens()) == matrices(model, r"_proj\.weight")


class Misnamed(nn.Module):
    """Two inputs and two outputs, defined out of order, under names that say the opposite."""

    def __init__(self):
        super().__init__()
        self.body, self.middle, self.token_embed, self.head = (nn.Linear(8, 8) for _ in range(4))
        self.inner, self.hidden = nn.Linear(8, 8), nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
        self.mix, self.table = nn.Parameter(torch.randn(8, 8)), nn.Parameter(torch.randn(3, 8))

    def forward(self, x, y):
        joined = torch.zeros(3, 16)
        joined[:, :8], joined[:, 8:] = self.inner(x) + self.table, self.middle(y)
        features = self.head(self.hidden(self.token_embed(joined[:, 4:12]).relu())) @ self.mix
        return self.body(features).softmax(-1), features


def test_a_run_decides_and_names_do_not():
    found = hidden(Misnamed(), (torch.randn(3, 8), torch.randn(3, 8)))
    assert found == ["mix", "token_embed.weight", "head.weight", "hidden.parametrizations.weight.original1"]


def test_lora_factors_go_with_the_weight_that_they_adapt():
    wb = Workbench(nn.Sequential(*(nn.Linear(8, 8) for _ in range(3))), torch.randn(2, 8))
    wb.add_lora(["0", "1", "2"], rank=2)
    assert list(wb.select("kind:hidden_matrix").parameters) == ["1.weight", "1.lora.A", "1.lora.B"]


def test_a_convolutional_network_has_none():
    with pytest.raises(WorkbenchError, match="Convolution kernels do not count"):
        hidden(nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 1), nn.Flatten(), nn.Linear(4, 2)))
