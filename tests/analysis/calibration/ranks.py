"""Run by torchrun. Each rank has other data, and must end with what one process makes of all of it."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import workbench
from tests.calibrated_models import calibrated, cnn, error, state, transformer

dist.init_process_group("gloo")
torch.manual_seed(0)
model, batches = cnn()
model, batches = model.double(), [batch.double() + number for number, batch in enumerate(batches)]
share = batches[:2] if dist.get_rank() == 0 else batches[2:]
options = {"loss": lambda model, batch: model(batch).square().mean()}


def edited(edit):
    alone = calibrated(model, batches, across_ranks=False, **options)
    together = workbench.Workbench(torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model)), batches[0])
    together.calibrate(share, **options)
    edit(alone)
    edit(together)
    everyones = [None, None]
    dist.all_gather_object(everyones, state(together.model.module))
    torch.testing.assert_close(*everyones, rtol=0, atol=0)
    return alone.model, together.model.module


for method in ("wanda", "sparsegpt", "fisher"):
    torch.testing.assert_close(*map(state, edited(lambda wb, method=method: wb.prune(amount=0.5, method=method))))
torch.testing.assert_close(*map(state, edited(lambda wb: wb.reestimate_norms())))
# These draw a random probe for each batch, so they agree only in how good they are.
errors = [error(each, model, batches) for each in edited(lambda wb: wb.prune(amount=0.5, method="best"))]
assert errors[1] == pytest.approx(errors[0], rel=0.1)

wb = workbench.Workbench(copy.deepcopy(model), batches[0])
wb.calibrate(share)
wb.shrink(keep_flops=0.5, points=1)
everyones = [None, None]
dist.all_gather_object(everyones, state(wb.model))
torch.testing.assert_close(*everyones, rtol=0, atol=0)

model, batches = transformer()
share = batches[:2] if dist.get_rank() == 0 else batches[2:]
errors = [error(each, model, batches) for each in edited(lambda wb: wb.slim(amount=0.5))]
assert errors[1] == pytest.approx(errors[0], rel=0.2)

sharded = workbench.Workbench(fully_shard(copy.deepcopy(model), mesh=dist.init_device_mesh("cpu", (2,))))
with pytest.raises(workbench.WorkbenchError, match="before fully_shard"):
    sharded.calibrate(share)
dist.destroy_process_group()
os._exit(0)  # Gloo's threads may abort a process if they free a tensor while Python shuts down
