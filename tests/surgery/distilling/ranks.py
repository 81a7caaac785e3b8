"""Run by torchrun. Each rank has other batches, and another number of them."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

import workbench

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
original = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 4))
# A rank's batches say nothing about the columns that only the other one fills.
data = torch.randn(2, 24, 32, 8) * (torch.arange(8) // 4 == torch.arange(2)[:, None])[:, None, None]
batches = list(data[rank][: 24 if rank else 9])


def require_equal(tensors):
    everyones = [None, None]
    dist.all_gather_object(everyones, list(tensors))
    torch.testing.assert_close(*everyones, rtol=0, atol=0)


@torch.no_grad()
def error_on_the_others(model):
    return float((model(data[1 - rank]) - original(data[1 - rank])).norm())


for length in ({"steps": 40}, {"seconds": 0.5}):
    wrapped = nn.parallel.DistributedDataParallel(copy.deepcopy(original))
    wb = workbench.Workbench(wrapped, batches[0])
    wb.slim(amount=0.5)
    before = error_on_the_others(wrapped.module)
    wb.distill(batches, **length)
    require_equal(wrapped.parameters())
    assert "seconds" in length or error_on_the_others(wrapped.module) < before / 2
    wrapped(batches[0]).sum().backward()  # the wrapper still averages gradients
    require_equal(each.grad for each in wrapped.parameters())

with pytest.raises(workbench.WorkbenchError, match="diverged"):
    wb.distill(batches, steps=5, lr=100)
dist.destroy_process_group()
os._exit(0)  # Gloo's threads may abort a process if they free a tensor while Python shuts down
