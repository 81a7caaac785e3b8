import pytest
import torch

from tests.models import mlp
from workbench import Workbench, WorkbenchError


def stepped(wb, optimizer):
    """How far one step on gradients of one moves the last bias."""
    *_, last = parameters = list(wb.model.parameters())
    before = last.detach().clone()
    for each in parameters:
        each.grad = torch.ones_like(each)
    optimizer.step()
    return float((before - last.detach()).mean())


@pytest.mark.parametrize(
    ("rates", "given"),
    [({}, {"lr": 0.5}), ({"layer_decay": 0.5}, {"lr": 0.5}), ({"lr": 0.5}, {"weight_decay": 0.1})],
)
def test_an_option_that_would_lose_to_a_default_is_refused_and_the_advice_works(rates, given):
    wb = Workbench(mlp())
    if rates:
        wb.set_rates(**rates)
    optimizer = torch.optim.AdamW(wb.param_groups(), **given)
    torch.optim.lr_scheduler.LinearLR(optimizer)
    for _ in range(2):
        with pytest.raises(WorkbenchError, match=rf"set_rates\({next(iter(given))}="):
            stepped(wb, optimizer)
    assert not optimizer.state
    wb.set_rates(**given)
    assert stepped(wb, torch.optim.AdamW(wb.param_groups(), **given)) == pytest.approx(0.5)


def test_what_the_user_chose_and_an_optimizers_own_defaults_pass():
    wb = Workbench(mlp())
    assert stepped(wb, torch.optim.RMSprop(wb.param_groups(), alpha=0)) == pytest.approx(1e-3, rel=1e-3)
    assert stepped(wb, torch.optim.SGD(wb.model.parameters(), lr=0.5)) == pytest.approx(0.5)
    by_hand = [group | {"lr": 0.25} for group in wb.param_groups()]
    assert stepped(wb, torch.optim.SGD(by_hand, lr=0.5)) == pytest.approx(0.25)
    wb.group("", name="all", lr=0.125)
    assert stepped(wb, torch.optim.SGD(wb.param_groups(), lr=0.5)) == pytest.approx(0.125)
