import argparse
import copy
import multiprocessing
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from timm.models import resume_checkpoint
from timm.utils import CheckpointSaver, ModelEmaV3
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close

from workbench import CheckpointFolder, Workbench, WorkbenchError, open_checkpoint, surgery
from workbench.training.resuming.latest import latest_checkpoint
from workbench.training.resuming.resuming import resume
from workbench.training.resuming.saving import save_checkpoint


def network(seed=0, classes=3):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, classes))


def assert_same(left, right):
    assert_close(left.state_dict(), right.state_dict(), rtol=0, atol=0)


SCHEDULERS = {
    "one cycle": lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=20),
    "milestones": lambda optimizer: torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 7, 7]),
    "numpy lambda": lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step / 20)),
}


class Run:
    """A training run that draws from every source of randomness."""

    def __init__(self, seed, schedule="one cycle", wrap=lambda model: model):
        random.seed(seed), np.random.seed(seed)
        self.model = network(seed)
        self.wrapped = wrap(self.model)
        optimizer = torch.optim.AdamW(self.model.parameters())
        self.parts = {
            "ema": AveragedModel(self.model),
            "optimizer": optimizer,
            "scheduler": SCHEDULERS[schedule](optimizer),
            "scaler": torch.amp.GradScaler("cpu", growth_interval=2),
            "others": {"loader": torch.Generator().manual_seed(seed)},
        }

    def train(self, epochs):
        ema, optimizer, scheduler, scaler, others = self.parts.values()
        for _ in range(3 * epochs):
            batch = torch.randn(6, 4, generator=others["loader"]) * random.random() + np.random.randn()
            optimizer.zero_grad()
            scaler.scale(self.wrapped(batch).square().mean()).backward()
            scaler.step(optimizer), scaler.update(), scheduler.step(), ema.update_parameters(self.model)


@pytest.mark.parametrize("schedule", SCHEDULERS)
def test_an_interrupted_run_of_a_pruned_model_equals_an_uninterrupted_one(tmp_path, schedule):
    whole = Run(0, schedule)
    surgery.prune(whole.model, "0", amount=0.5)
    whole.train(2)
    save_checkpoint(tmp_path / "new" / "last.pth", whole.model, epoch=1, best_metric=np.float32(0.5), **whole.parts)
    whole.train(2)

    restarted = Run(99, schedule)
    state = resume(tmp_path / "new", restarted.model, **restarted.parts)
    assert (state.next_epoch, state.best_metric) == (2, 0.5)
    restarted.train(2)
    assert_same(restarted.model, whole.model)
    assert_same(restarted.parts["ema"], whole.parts["ema"])
    assert restarted.parts["scaler"].state_dict() == whole.parts["scaler"].state_dict()


def test_a_file_of_the_first_format_version_still_resumes():
    run = Run(5)
    state = resume(Path(__file__).parent / "data" / "training-v1.pth", run.model, **run.parts)
    assert state.restored == ["model", "ema", "optimizer", "scheduler", "scaler", "loader", "random state"]
    assert (state.next_epoch, state.step, state.best_metric, state.extras["note"]) == (1, 3, 0.25, "kept")
    run.train(1)
    assert (run.model[0].weight == 0).sum() == 16


def test_our_files_have_plain_names_and_open_in_torch_and_timm(tmp_path):
    run, model = Run(0), network()
    model[3] = nn.DataParallel(model[3])
    save_checkpoint(tmp_path / "w", nn.DataParallel(model), epoch=4, **run.parts)
    assert list(torch.load(tmp_path / "w", weights_only=True)["state_dict"]) == list(network().state_dict())
    assert resume_checkpoint(network(1), tmp_path / "w", run.parts["optimizer"]) == 5


def test_resuming_from_timms_saver(tmp_path):
    run, fresh = Run(0), Run(1)
    ema, fresh_ema = ModelEmaV3(network(2)), ModelEmaV3(fresh.model)
    run.train(1)
    arguments = argparse.Namespace(model="net")
    saver = CheckpointSaver(run.model, run.parts["optimizer"], arguments, ema, checkpoint_dir=str(tmp_path))
    saver.save_checkpoint(2, 0.9), saver.save_checkpoint(3, 0.7)
    state = resume(tmp_path, fresh.model, optimizer=fresh.parts["optimizer"], ema=fresh_ema)
    assert (state.next_epoch, state.best_metric) == (4, 0.9)
    assert_same(fresh_ema, ema)
    assert_close(fresh.parts["optimizer"].state_dict()["state"], run.parts["optimizer"].state_dict()["state"])


@pytest.mark.parametrize("version", [{}, {"version": 1}, {"version": 2}])
def test_the_next_epoch_of_a_timm_file_is_timms(tmp_path, version):
    torch.save({"state_dict": network().state_dict(), "epoch": 7, **version}, tmp_path / "w")
    assert resume(tmp_path / "w", network()).next_epoch == resume_checkpoint(network(), tmp_path / "w")


def test_a_swin_style_file_starts_the_ema_from_the_model(tmp_path):
    run, fresh, ema = Run(0), Run(1), network(2)
    run.train(1)
    content = {"model": run.model.state_dict(), "optimizer": run.parts["optimizer"].state_dict(), "epoch": 7}
    content |= {"lr_scheduler": run.parts["scheduler"].state_dict(), "max_accuracy": np.float64(81.2)}
    torch.save(content | {"config": argparse.Namespace(TAG="a"), "state_dict_ema": None}, tmp_path / "w")
    with pytest.warns(UserWarning, match="has no 'scaler'"):
        state = resume(tmp_path / "w", fresh.model, **fresh.parts | {"ema": ema, "others": None})
    assert (state.next_epoch, state.best_metric, state.extras["config"].TAG) == (8, 81.2, "a")
    assert fresh.parts["scheduler"].last_epoch == 3
    assert_same(ema, run.model)


def test_fine_tuning_takes_weights_only_into_the_ema_too(tmp_path):
    run, model, ema = Run(0), network(1, classes=2), network(2, classes=2)
    run.train(1)
    save_checkpoint(tmp_path / "w", run.model, epoch=9, **run.parts)
    optimizer, before = torch.optim.AdamW(model.parameters()), torch.rand(1) * 0 + torch.get_rng_state()
    with pytest.raises(WorkbenchError, match="finetune=True"):
        resume(tmp_path / "w", model)
    state = resume(tmp_path / "w", model, ema=ema, optimizer=optimizer, finetune=True)
    assert (state.next_epoch, state.report.skipped, dict(optimizer.state)) == (0, ["3.weight", "3.bias"], {})
    assert torch.equal(model[0].weight, run.model[0].weight)
    assert torch.equal(before, torch.get_rng_state().float())
    assert_same(ema, model)


@pytest.mark.parametrize("pick", [lambda parameters: parameters[:2], lambda parameters: parameters[::-1]])
def test_an_optimizer_that_does_not_fit_restores_nothing(tmp_path, pick):
    run, model = Run(0), network(1)
    run.train(1)
    save_checkpoint(tmp_path / "w", run.model, **run.parts)
    optimizer, before = torch.optim.AdamW(pick(list(model.parameters())), lr=7), copy.deepcopy(model)
    with pytest.raises(WorkbenchError, match=r"optimizer in .* does not fit"):
        resume(tmp_path / "w", model, optimizer=optimizer)
    assert_same(model, before)
    assert (optimizer.param_groups[0]["lr"], dict(optimizer.state)) == (7, {})


def test_a_failed_save_keeps_the_earlier_file(tmp_path):
    save_checkpoint(tmp_path / "w", network(), epoch=1)
    with pytest.raises(WorkbenchError, match="earlier file is intact"):
        save_checkpoint(tmp_path / "w", network(), epoch=2, extras={"function": lambda: 0})
    assert [open_checkpoint(path).extras["epoch"] for path in tmp_path.iterdir()] == [1]


@pytest.mark.parametrize(("mode", "best_epoch"), [("max", 2), ("min", 1)])
def test_a_folder_keeps_the_last_and_the_best_across_restarts(tmp_path, mode, best_epoch):
    (tmp_path / "notes.txt").write_text("mine")
    metrics = [float("nan"), 0.1, 0.9, 0.5, None, 0.6]
    for epoch, metric in enumerate(metrics):
        folder = CheckpointFolder(tmp_path, keep=2, mode=mode)
        assert folder.resume(network()).next_epoch == epoch
        folder.save(network(epoch), epoch=epoch, metric=metric)
    kept = ["best.pth", "checkpoint-epoch0004.pth", "checkpoint-epoch0005.pth", "notes.txt"]
    assert sorted(path.name for path in tmp_path.iterdir()) == kept
    assert open_checkpoint(folder.best).extras["epoch"] == best_epoch
    assert folder.resume(network()).best_metric == folder.best_metric == metrics[best_epoch]


def test_the_latest_is_by_epoch_and_damaged_files_are_passed_over_with_a_warning(tmp_path):
    assert latest_checkpoint(tmp_path) is latest_checkpoint(tmp_path / "absent") is None
    for epoch in (12, 11, 10, 9):
        save_checkpoint(tmp_path / f"e{epoch}.pth", network(), epoch=epoch)
    os.truncate(tmp_path / "e12.pth", 900)
    weight = network()[0].weight.detach().numpy().tobytes()
    (tmp_path / "e11.pth").write_bytes((tmp_path / "e11.pth").read_bytes().replace(weight, weight[::-1]))
    shutil.copy(tmp_path / "e12.pth", tmp_path / ".e13.pth.0a.partial")
    with pytest.warns(UserWarning, match="damaged") as caught:
        assert latest_checkpoint(tmp_path) == tmp_path / "e10.pth"
    assert ["e12.pth" in str(caught[0].message), "e11.pth" in str(caught[1].message), len(caught)] == [True, True, 2]


def on_two_ranks(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    whole, restarted = (Run(seed + rank, wrap=nn.parallel.DistributedDataParallel) for seed in (0, 50))
    whole.train(1)
    saved = CheckpointFolder(folder / "run").save(whole.wrapped, epoch=0, all_ranks=True, **whole.parts)
    assert (saved is None) == (rank == 1)
    whole.train(1)
    resume(folder / "run", restarted.wrapped, **restarted.parts)
    restarted.train(1)
    assert_close(list(restarted.model.parameters()), list(whole.model.parameters()), rtol=0, atol=0)
    mesh, values = init_device_mesh("cpu", (2,)), torch.arange(35.0).view(5, 7)
    pieces = {f"by_axis_{axis}": distribute_tensor(values, mesh, [Shard(axis)]) for axis in (0, 1)}
    dcp.save({"model": pieces}, checkpoint_id=folder / "sharded")
    dist.destroy_process_group()


@pytest.mark.skipif(not Path("/sys/class/net/lo").exists(), reason="needs Linux's loopback interface")
def test_two_ranks_resume_exactly_and_their_sharded_tensors_open_whole(tmp_path):
    ranks = [
        multiprocessing.get_context("fork").Process(target=on_two_ranks, args=(r, tmp_path), daemon=True)
        for r in (0, 1)
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(60)
    assert [process.exitcode for process in ranks] == [0, 0]
    values = torch.arange(35.0).view(5, 7)
    assert_close(dict(open_checkpoint(tmp_path / "sharded")), {"by_axis_0": values, "by_axis_1": values})


def test_a_model_saved_into_a_runs_folder_does_not_hide_the_run(tmp_path):
    model, folder = network(), CheckpointFolder(tmp_path)
    folder.save(model, epoch=4)
    Workbench(model).save(tmp_path)
    assert folder.resume(network()).next_epoch == resume(tmp_path, network()).next_epoch == 5


def test_an_optimizer_of_another_kind_is_refused_and_still_steps(tmp_path):
    saved, model = network(1), network()
    save_checkpoint(tmp_path / "run.pth", saved, optimizer=torch.optim.AdamW(saved.parameters()))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    with pytest.raises(WorkbenchError, match=r"another kind.*'momentum'"):
        resume(tmp_path / "run.pth", model, optimizer=optimizer)
    optimizer.step()
    assert optimizer.param_groups[0]["lr"] == 0.5
    assert_same(model, network())


def test_others_need_names(tmp_path):
    with pytest.raises(WorkbenchError, match="others must be a dict"):
        save_checkpoint(tmp_path / "run.pth", network(), others=[torch.Generator()])
