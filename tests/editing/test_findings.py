import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.models import convnet, images, mlp, rows, snapshot, tokens
from workbench import Workbench


def kinds(wb):
    return [finding.kind for finding in wb.check()]


def test_a_sound_setup_has_no_findings_and_checking_changes_nothing():
    wb = Workbench(convnet(), images())
    wb.freeze("stem")
    wb.prune(amount=0.5)
    wb.set_rates(layer_decay=0.5)
    wb.attach(torch.optim.AdamW(wb.param_groups()))
    before, random_state = snapshot(wb.model), torch.get_rng_state()
    assert wb.check() == []
    assert snapshot(wb.model) == before
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(parameter.grad is None for parameter in wb.model.parameters())


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_frozen_embedding_under_reentrant_checkpointing():
    class Checkpointed(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.block, self.head = nn.Embedding(50, 4), nn.Linear(4, 4), nn.Linear(4, 2)

        def forward(self, ids):
            return self.head(checkpoint(self.block, self.embed(ids), use_reentrant=True))

    wb = Workbench(Checkpointed(), tokens())
    assert wb.check() == []
    wb.freeze("embed")
    (finding,) = wb.check()
    assert finding.names == ("block.weight", "block.bias")
    assert "use_reentrant" in finding.message


def test_a_hold_that_convert_sync_batchnorm_dropped():
    wb = Workbench(convnet())
    wb.freeze("stem")
    nn.SyncBatchNorm.convert_sync_batchnorm(wb.model)
    assert [(finding.kind, finding.names) for finding in wb.check()] == [("norm_drifts", ("stem.1",))]


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10),
        lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10, eta_min=0.05),
    ],
)
def test_a_scheduler_that_flattens_the_rates(schedule):
    wb = Workbench(mlp())
    wb.set_rates(0.1, layer_decay=0.5)
    optimizer = torch.optim.AdamW(wb.param_groups())
    wb.attach(optimizer, scheduler=schedule(optimizer))
    assert kinds(wb) == ["rates_flattened"]


def test_faults_made_by_hand():
    wb = Workbench(mlp(), rows())
    wb.attach(torch.optim.SGD(wb.model.parameters(), 0.1))
    wb.prune("0", amount=0.5)
    wb.model[0].weight.data.fill_(1)
    wb.model[2].bias.data[0] = torch.nan
    wb.model[4] = nn.Linear(16, 2)
    assert kinds(wb) == ["not_finite", "mask_broken", "not_in_optimizer"]


def test_a_model_that_trains_only_with_targets_is_checked_with_the_calibrations_loss():
    class Detector(nn.Module):
        def __init__(self):
            super().__init__()
            self.used, self.unused = nn.Linear(4, 2), nn.Linear(4, 2)

        def forward(self, images, targets=None):
            found = self.used(torch.stack(images))
            return {"boxes": (found - targets).square().mean()} if self.training else found

    inputs = list(torch.ones(3, 4))
    wb = Workbench(Detector(), inputs)
    assert kinds(wb) == ["does_not_run"]
    wb.calibrate([(inputs, torch.zeros(3, 2))], loss=lambda model, batch: sum(model(*batch).values()))
    assert [(each.kind, each.names) for each in wb.check()] == [("no_gradient", ("unused.weight", "unused.bias"))]
