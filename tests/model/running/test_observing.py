import pytest
import torch
from torch import nn

from workbench import Workbench


class Table(nn.Module):
    """It fills a buffer at its first call and notes that in an attribute, as rotary embeddings do."""

    def __init__(self, how):
        super().__init__()
        self.how, self.is_filled, self.linear = how, False, nn.Linear(3, 3)
        if how != "added":
            self.register_buffer("table", torch.zeros(3))

    def forward(self, x):
        if not self.is_filled:
            self.is_filled = True
            self.table.fill_(2) if self.how == "in place" else self.register_buffer("table", torch.full((3,), 2.0))
        return self.linear(x) * self.table


@pytest.mark.parametrize("how", ["replaced", "in place", "added"])
def test_looking_leaves_a_cached_buffer_in_step_with_its_attributes(how):
    model, x = Table(how), torch.ones(1, 3)
    keys = list(model.state_dict())
    Workbench(model, x).layers()
    assert list(model.state_dict()) == keys
    assert torch.equal(model(x), 2 * model.linear(x))


def test_a_check_does_not_step_an_optimizer_that_runs_in_the_backward_pass():
    model, x = nn.Linear(3, 1, bias=False), torch.ones(1, 3)
    optimizer, before = torch.optim.SGD(model.parameters(), lr=1), model.weight.detach().clone()
    model.weight.register_post_accumulate_grad_hook(lambda _: optimizer.step() or optimizer.zero_grad())
    assert Workbench(model, x).check() == []
    assert torch.equal(model.weight, before)
    model(x).sum().backward()
    assert torch.equal(model.weight, before - 1)
