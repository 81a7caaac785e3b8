"""`fresh_weights` against a layer that is built anew."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

from tests.table.rows import ROWS
from workbench import surgery


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("source", [nn.utils, parametrizations], ids=["hook", "parametrization"])
@pytest.mark.parametrize("norm", ["weight_norm", "spectral_norm"])
def test_a_computed_weight_is_drawn_as_a_plain_one(source, norm):
    plain, model = nn.Sequential(nn.Conv1d(8, 6, 3)), nn.Sequential(getattr(source, norm)(nn.Conv1d(8, 6, 3))).eval()
    for each in (plain, model):
        surgery.replace(each, "0", "fresh_weights", seed=3)
    if norm == "spectral_norm":
        plain[0].weight.data /= torch.linalg.matrix_norm(plain[0].weight.flatten(1), 2)
    inputs = torch.randn(2, 8, 5)
    torch.testing.assert_close(model(inputs), plain(inputs))


@pytest.mark.parametrize(
    ("name", "path", "keys"),
    [
        ("Gemma 3", "model.layers.1", ["input_layernorm.weight"]),
        ("Mamba", "backbone.layers.1", ["mixer.A_log", "mixer.D"]),
    ],
)
def test_what_pytorch_has_no_rule_for_starts_as_in_its_library(name, path, keys):
    model, fresh = ROWS[name].model(), ROWS[name].make()
    surgery.replace(model, path, "fresh_weights")
    for key in keys:
        assert torch.equal(model.get_parameter(f"{path}.{key}"), fresh.get_parameter(f"{path}.{key}"))
