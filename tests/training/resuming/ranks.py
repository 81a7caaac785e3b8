"""Run by torchrun: `ranks.py FOLDER`. Each check compares with an unwrapped twin, and rank 0 writes the outcomes."""

import copy
import json
import math
import os
import sys
import time
import traceback
from datetime import timedelta
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.nn.parallel import DistributedDataParallel

import workbench
from workbench import Workbench, WorkbenchError, surgery, training

INPUTS = torch.randn(8, 8, generator=torch.Generator().manual_seed(1))


def network(rounded=False):
    """Odd sizes give uneven shards, and the last layer leaves rank 1 an empty one. Rounding makes many ties."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 13), nn.Tanh(), nn.Linear(13, 12), nn.Tanh(), nn.Linear(12, 1))
    for parameter in model.parameters() if rounded else ():
        parameter.data = (parameter.data * 16).round() / 16
    return model


def shard(model, **options):
    options = {"mesh": init_device_mesh("cpu", (dist.get_world_size(),))} | options
    fully_shard(model[0], **options)
    return fully_shard(model, **options)


def whole(model):
    return [p.full_tensor() if isinstance(p, DTensor) else p.detach() for p in model.parameters()]


def assert_same(model, twin, tolerance=0.0):
    torch.testing.assert_close(whole(model), whole(twin), atol=tolerance, rtol=0)
    assert not surgery.compare_masks(model, twin)
    for name, kept in surgery.get_masks(model).items():
        assert not dict(zip(dict(twin.named_parameters()), whole(model), strict=True))[name][~kept].any()


def train(model, optimizer, inputs, steps=3):
    for _ in range(steps):
        optimizer.zero_grad()
        (model(inputs) - 1).square().mean().backward()
        optimizer.step()


def own_half():
    return INPUTS.chunk(dist.get_world_size())[dist.get_rank()]


def assert_trains_alike(model, twin):
    train(model, torch.optim.SGD(model.parameters(), 0.05, momentum=0.9), own_half())
    train(twin, torch.optim.SGD(twin.parameters(), 0.05, momentum=0.9), INPUTS)
    assert_same(model, twin, 1e-5)
    for ours, theirs, values in zip(model.parameters(), twin.parameters(), whole(model), strict=True):
        ours.grad = theirs.grad = None
        theirs.data.copy_(values)


def edit(wb):
    wb.prune(amount=0.5, scope="global")
    wb.freeze("0")
    wb.set_rates(lr=0.01, layer_decay=0.5)
    return wb


def check_a_recipe_applies_before_and_after_each_wrapper(folder):
    for wrap in (shard, DistributedDataParallel, training.wrap_ddp):
        for before in (True, False):
            reference, model = edit(Workbench(network(), INPUTS)), network()
            model = model if before else wrap(model)
            wb = Workbench(model, INPUTS)
            wb.apply(reference.recipe)
            model = wrap(model) if before else model
            assert wb.group_table().equals(reference.group_table())
            assert wb.sparsity().equals(reference.sparsity())
            assert {id(p) for group in wb.param_groups() for p in group["params"]} == {
                id(p) for p in model.parameters() if p.requires_grad
            }
            assert_trains_alike(model, reference.model)


def check_sharded_masks_equal_those_of_one_process_with_no_gathering(folder):
    layouts = [
        {},
        {"shard_placement_fn": lambda p: Shard(1) if p.ndim == 2 and p.shape[1] % 2 == 0 else None},
        {"mesh": init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))},
        {"mesh": init_device_mesh("cpu", (1, 2), mesh_dim_names=("replicate", "shard"))},
    ]
    for layout in layouts:
        for rounded in (True,) if layout else (True, False):
            ours, theirs = Workbench(shard(network(rounded), **layout)), Workbench(network(rounded))
            for amount, scope in ((0.03, "global"), (0.05, "layer"), (0.37, "global"), (0.2, "global"), (0.6, "layer")):
                with mock.patch.object(DTensor, "redistribute", side_effect=AssertionError("weights were gathered")):
                    found = ours.prune(amount=amount, scope=scope)
                assert found.result == theirs.prune(amount=amount, scope=scope).result
                assert_same(ours.model, theirs.model)
            while ours.can_undo:
                ours.undo()
            assert_same(ours.model, network(rounded))


def check_the_other_mask_edits_on_shards(folder):
    ours, theirs = Workbench(shard(network(True)), INPUTS), Workbench(network(True))
    with torch.no_grad():
        ours.model(INPUTS)  # leaves the root's parameters unsharded
    for wb in (ours, theirs):
        wb.adopt_masks()
        wb.prune(amount=0.2, method="random", scope="global", seed=3)
        wb.prune("0", pattern="2:4")
        wb.prune("2", 0.5, pattern="4x1")
        wb.release_masks("4")
    assert_trains_alike(ours.model, theirs.model)
    assert surgery.sparsity(ours.model.parameters()) == surgery.sparsity(theirs.model.parameters())
    assert not ours.check()
    ours.finalize()
    assert not surgery.get_masks(ours.model)


def check_freezing_and_unfreezing_in_mid_run(folder):
    calls = []

    def counting_hook(state, bucket):
        calls.append(1)
        return allreduce_hook(None, bucket)

    for wrap in (shard, DistributedDataParallel):
        model, twin = network(), network()
        pair = Workbench(model), Workbench(twin)  # the first does not know of the wrapper
        wrapped = wrap(model)
        wrapped.register_comm_hook(None, counting_hook) if wrap is DistributedDataParallel else None
        for change in (lambda wb: wb.freeze(["0", "2"]), lambda wb: wb.unfreeze("2"), Workbench.undo, Workbench.undo):
            list(map(change, pair))
            assert_trains_alike(wrapped, twin)
    assert len(calls) == 12


def check_frozen_rows_on_shards(folder):
    def embedding():
        torch.manual_seed(0)
        wb = Workbench(nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 1)))
        wb.freeze("0")
        wb.resize_embedding(7, target="0", seed=0, train_new=True)
        return wb.model

    model, before = shard(embedding()), embedding()[0].weight
    train(model, torch.optim.AdamW(model.parameters(), 0.1), torch.arange(7))
    assert (whole(model)[0] == before).all(1).tolist() == [True] * 5 + [False] * 2


def check_ddp_follows_cuts_and_removals(folder):
    model, twin = DistributedDataParallel(network()), network()
    pair = Workbench(model, INPUTS), Workbench(twin, INPUTS)
    changes = [lambda wb: wb.slim(amount=0.5, dry_run=True), lambda wb: wb.slim(amount=0.5), lambda wb: wb.remove("1")]
    for change in changes:
        list(map(change, pair))
        assert_trains_alike(model, twin)


def check_what_a_wrapper_cannot_follow_is_refused(folder):
    sharded = Workbench(model := network(), INPUTS)
    sharded.freeze("0")
    sharded.calibrate([own_half()])
    shard(model)
    for attempt in (
        lambda: sharded.slim(amount=0.5),
        lambda: sharded.replace_head(2),
        lambda: sharded.remove("2"),
        lambda: sharded.prune(amount=0.5, method="wanda"),
        lambda: sharded.load(network()),
        sharded.undo,
    ):
        with pytest.raises(WorkbenchError, match="before wrapping"):
            attempt()

    wb, twin = Workbench(network(), INPUTS), network()
    wb.freeze("0")
    surgery.freeze(twin, "0")
    wrapped = training.wrap_ddp(wb.model)
    for attempt in (lambda: wb.replace_head(2), lambda: wb.unfreeze("0"), lambda: wb.add_lora("2", rank=2), wb.undo):
        with pytest.raises(WorkbenchError, match=r"would not synchronize.*before wrapping"):
            attempt()
    assert_trains_alike(wrapped, twin)
    del wrapped
    wb.undo()
    with pytest.raises(WorkbenchError, match=r"static graph.*before wrapping"):
        surgery.freeze(DistributedDataParallel(network(), static_graph=True), "0")


def check_fsdp1_is_refused(folder):
    for original in (False, True):
        wb, rows = Workbench(model := network(), INPUTS), Workbench(nn.Sequential(nn.Embedding(5, 4)))
        wb.prune(amount=0.5)
        rows.freeze()
        rows.resize_embedding(7, target="0", seed=0, train_new=True)
        options = {"device_id": torch.device("cpu"), "use_orig_params": original}
        wrapped, table = (FullyShardedDataParallel(each.model, **options) for each in (wb, rows))
        for attempt, *arguments in (
            (wb.prune, "2.weight", 0.7),
            (wb.undo,),
            (wb.sparsity,),
            (surgery.freeze, wrapped),
            (training.wrap_ddp, wrapped),
            (workbench.save_distributed, folder / "flat", wrapped),
            (workbench.resume, folder / "of-one", model),
            (train, wrapped, torch.optim.SGD(wrapped.parameters()), own_half()),
            (train, table, torch.optim.SGD(table.parameters()), torch.arange(7)),
        ):
            with pytest.raises(WorkbenchError, match=r"FSDP1.*fully_shard"):
                attempt(*arguments)

    (wb := Workbench(network())).prune(amount=0.5)
    wb.finalize()
    wrapped = FullyShardedDataParallel(wb.model, **options)
    train(wrapped, torch.optim.SGD(wrapped.parameters()), own_half())


def check_ddp_follows_a_cut_made_while_nothing_trains(folder):
    model, twin = DistributedDataParallel(network()), network()
    for wb in (Workbench(model, INPUTS), Workbench(twin, INPUTS)):
        wb.freeze()
        wb.slim(amount=0.5)
        wb.unfreeze()
    assert_trains_alike(model, twin)


def check_ddp_follows_a_change_of_precision(folder):
    wrapped = training.wrap_ddp(model := network())
    precision = training.MixedPrecision(model, torch.optim.SGD(model.parameters()), torch.bfloat16)
    for then in (precision.to_float32, model.zero_grad):
        wrapped(own_half()).sum().backward()
        assert all(torch.equal(training.average_over_ranks(p.grad), p.grad) for p in model.parameters())
        then()

    fixed = DistributedDataParallel(model := network(), static_graph=True)
    with pytest.raises(WorkbenchError, match=r"static graph.*before wrapping"):
        training.MixedPrecision(fixed, torch.optim.SGD(model.parameters()))
    precision = training.MixedPrecision(model := network(), torch.optim.SGD(model.parameters()), torch.bfloat16)
    fixed = DistributedDataParallel(model, static_graph=True)
    with pytest.warns(UserWarning, match="wrap the model again"):
        precision.to_float32()


def check_ranks_watch_the_same_steps_of_a_sharded_run(folder):
    model, twin = shard(network()), network()
    optimizer = torch.optim.SGD(model.parameters())
    clock = mock.patch("workbench.training.watching.TIME_SHARE", math.inf)  # by which every step would be due
    with clock, Workbench(model).watch(optimizer, p=math.inf) as watcher:
        train(model, optimizer, own_half())
    train(twin, torch.optim.SGD(twin.parameters()), INPUTS, steps=1)
    assert [sample.step for sample in watcher.samples] == [1]
    assert watcher.samples[0].gradient_norm == pytest.approx(training.gradient_norm(twin, math.inf))


def check_an_averaged_copy_follows_edits_of_shards(folder):
    wb, ema = Workbench(shard(network())), shard(network())
    wb.attach(ema=ema)
    wb.prune(amount=0.5)
    torch.testing.assert_close(whole(ema), whole(wb.model), atol=0, rtol=0)
    wb.undo()
    assert_same(ema, network())
    with pytest.raises(WorkbenchError, match="only one is sharded"):
        wb.attach(ema=network())


def check_ranks_never_drift_apart_through_a_seed(folder):
    model = DistributedDataParallel(network())
    surgery.prune(model, amount=0.5, method="random")
    assert torch.equal(training.average_over_ranks(model.module[0].weight), model.module[0].weight)
    surgery.prune(model := network(), amount=0.5, method="random", seed=dist.get_rank())
    with pytest.raises(WorkbenchError, match="ranks differ"):
        training.wrap_ddp(model)


def check_calibration_statistics_are_summed_across_ranks(folder):
    data = (
        torch.randn(64, 8, generator=torch.Generator().manual_seed(2))
        * torch.rand(2, 1, 8).expand(2, 32, 8).flatten(0, 1).exp() ** 3
    )
    dist.broadcast(data, 0)
    for method in ("wanda", "sparsegpt"):
        together, alone, half = (
            Workbench(DistributedDataParallel(network())),
            Workbench(network()),
            Workbench(network()),
        )
        together.calibrate([data.chunk(2)[dist.get_rank()]])
        alone.calibrate(data.chunk(2), across_ranks=False)
        half.calibrate([data.chunk(2)[dist.get_rank()]], across_ranks=False)
        for wb in (together, alone, half):
            wb.prune(amount=0.5, method=method)
        assert_same(together.model, alone.model, 1e-4)
        assert surgery.compare_masks(half.model, alone.model)


def check_the_helpers(folder):
    rank = dist.get_rank()
    assert not training.wrap_ddp(network()).find_unused_parameters
    assert training.wrap_ddp(edit(Workbench(network())).model).find_unused_parameters
    assert training.wrap_ddp(frozen := network().requires_grad_(False)) is frozen
    with training.rank_zero_first():
        if rank == 0:
            time.sleep(0.3)
            (folder / "download").touch()
        assert (folder / "download").exists()
    mine = torch.tensor([rank, 60000], dtype=torch.float16)
    assert training.average_over_ranks(mine).tolist() == [0.5, 60000]
    assert mine[0] == rank
    assert training.average_over_ranks(rank + 1) == 1.5
    assert training.average_over_ranks(np.float32(rank)) == 0.5
    assert torch.equal(training.average_over_ranks(shard(network())[0].bias), network()[0].bias)


def new_run(wrap=lambda model: model, pruned=True):
    wb = edit(Workbench(network()))
    pruned or wb.release_masks()
    model = wrap(wb.model)
    optimizer = torch.optim.AdamW(wb.param_groups())
    return model, {"optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)}


def run_epoch(model, state, inputs):
    train(model, state["optimizer"], inputs)
    state["scheduler"].step()


def two_epochs_in_one_process():
    model, state = new_run()
    for _ in range(2):
        run_epoch(model, state, INPUTS)
    return model


def check_saving_and_resuming_across_wrappers_and_world_sizes(folder):
    model, state = new_run(shard)
    run_epoch(model, state, own_half())
    for _ in range(2):  # the second replaces the first
        workbench.save_distributed(folder / "run" / "of-two", model, epoch=0, extras={"note": "kept"}, **state)
    random_state = copy.deepcopy(torch.get_rng_state())
    for source in (folder / "run", folder / "of-one"):
        for wrap in (shard, training.wrap_ddp):
            model, state = new_run(wrap, pruned=False)
            torch.manual_seed(5)
            resumed = workbench.resume(source, model, **state)
            assert resumed.next_epoch == 1
            assert torch.equal(torch.get_rng_state(), random_state) == (source.name == "run")
            run_epoch(model, state, own_half())
            assert_same(model, two_epochs_in_one_process(), 1e-5)
    with pytest.raises(WorkbenchError, match="not a distributed checkpoint"):
        workbench.save_distributed(folder, model)


def check_what_differs_between_ranks_is_saved_as_rank_0_has_it(folder):
    model, fresh = nn.BatchNorm1d(8), nn.BatchNorm1d(8)
    model(own_half())
    for size in (1, 100_000):  # which rank is the least busy depends on the sizes
        model.ballast = fresh.ballast = nn.Parameter(torch.zeros(size))
        workbench.save_distributed(folder / "unequal", model, extras={"rank": dist.get_rank()})
        assert workbench.resume(folder / "unequal", fresh).extras == {"rank": 0}
        torch.testing.assert_close(fresh.running_mean, INPUTS[:4].mean(0) * 0.1)


def run_example(folder, out, *options):
    from examples import finetune_distributed as example

    paths = [str(folder / name) for name in ("llama", "recipe.yaml", "text.txt", out)]
    return example.fine_tune(example.parse([*paths, "--length", "8", "--batch-size", "4", *options]))


def check_the_example_starts_sharded_and_carries_on_replicated(folder):
    assert isinstance(next(run_example(folder, "tuned", "--steps", "2", "--fsdp").parameters()), DTensor)
    assert isinstance(run_example(folder, "tuned", "--steps", "4"), DistributedDataParallel)


CHECKS = {name.removeprefix("check_"): check for name, check in dict(globals()).items() if name.startswith("check_")}

if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    outcomes, folder = {}, Path(sys.argv[1])
    for name, check in CHECKS.items():
        try:
            check(folder)
            outcomes[name] = ""
        except BaseException:
            outcomes[name] = traceback.format_exc()
        (folder / f"rank-{dist.get_rank()}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()
    os._exit(0)  # Gloo's threads may abort a process if they free a tensor while Python shuts down
