import pytest
import torch
from torch import nn
from torch.nn import functional as F

import workbench
from tests.models import convnet, images, mlp, rows, snapshot, train
from workbench import Workbench, WorkbenchError, surgery


@pytest.mark.parametrize("replacement", [nn.GELU(), nn.GELU, lambda old: nn.GELU(), "activation"])
def test_each_form_of_replacement_gives_every_place_its_own_layer(replacement):
    model = mlp()
    assert surgery.replace(model, nn.ReLU, replacement).changed == ["1", "3"]
    assert type(model[1]) is type(model[3]) is nn.GELU
    assert model[1] is not model[3]


def test_a_new_layer_takes_the_dtype_mode_and_freeze_of_the_old():
    wb = Workbench(mlp().double().eval(), rows().double())
    wb.freeze("2")
    wb.replace("2", nn.Linear(16, 16))
    new = wb.model[2]
    assert (new.weight.dtype, new.training, new.weight.requires_grad) == (torch.float64, False, False)


def test_a_shared_layer_stays_shared():
    layer = nn.Linear(8, 8)
    model = nn.Sequential(layer, layer)
    surgery.replace(model, nn.Linear, "fresh_weights")
    assert model[0] is model[1] is not layer


def test_frozen_batch_norm_equals_batch_norm_in_eval_mode():
    model = convnet()
    train(model, images(), torch.optim.SGD(model.parameters(), 0.1))
    model.drop.p = 0
    expected = model.eval()(images())
    surgery.replace(model, nn.BatchNorm2d, "frozen_batch_norm")
    torch.testing.assert_close(model.train()(images()), expected)


def test_registered_replacements_take_options():
    wb = Workbench(convnet(), images())
    wb.replace("blocks", "group_norm", groups=8)
    wb.replace("drop", "dropout", p=0.4)
    wb.replace("blocks.1", "identity")
    assert (wb.model.blocks[0].bn.num_groups, wb.model.drop.p, type(wb.model.blocks[1])) == (6, 0.4, nn.Identity)
    assert type(wb.model.stem[1]) is nn.BatchNorm2d


def test_a_users_own_replacement(monkeypatch):
    from workbench.surgery.replacing.registry import REPLACEMENTS

    monkeypatch.setitem(REPLACEMENTS, "leaky", None)  # so that it goes when the test ends

    @workbench.register_replacement("leaky", applies_to=nn.ReLU)
    def leaky(old, slope=0.1):
        return nn.LeakyReLU(slope)

    model = mlp()
    surgery.replace(model, None, "leaky", slope=0.3)
    assert model[3].negative_slope == 0.3


def test_the_report_names_functional_calls_that_it_could_not_reach():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.act = nn.Linear(8, 8), nn.ReLU()

        def forward(self, x):
            return F.relu(self.act(self.inner(x)) - 1)

    assert "relu" in " ".join(Workbench(Mixed(), rows()).replace(nn.ReLU, nn.GELU).notes)
    assert Workbench(mlp(), rows()).replace(nn.ReLU, nn.GELU).notes == []


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("2", nn.Linear(5, 5)), {}, "'2'"),
        (("2", lambda old: None), {}, "returned NoneType"),
        (("2", lambda old: 1 / 0), {}, "ZeroDivisionError"),
        (("2", "identiy"), {}, "Did you mean 'identity'"),
        (("2", "dropout"), {}, "fits no layer"),
        (("1", "activation"), {"to": "Swish"}, "'SiLU'"),
        (("1", "activation"), {"too": "SiLU"}, "no option 'too'"),
        (("2.weight", nn.ReLU), {}, "is a tensor"),
        (("2", 5), {}, "not a replacement"),
        (("", nn.ReLU), {}, "model itself"),
    ],
)
def test_a_bad_replacement_changes_nothing(arguments, options, message):
    wb = Workbench(mlp(), rows())
    with pytest.raises(WorkbenchError, match=message):
        wb.replace(*arguments, **options)
    assert snapshot(wb.model) == snapshot(mlp())
    assert not wb.can_undo
