import itertools
import os
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from tests.disasters import fails_cleanly_on_full_disk, killed_at
from workbench import CheckpointFolder, WorkbenchError, latest_checkpoint, resume, save_checkpoint, save_distributed

RELEASED = Path(__file__).parent / "data" / "folder-v1"  # losses of 3, 0.1 and 0.5 at epochs 0 to 2, with mode="min"


def net(value=0.0):
    model = nn.Linear(4, 4)
    nn.init.constant_(model.weight, value)
    return model


def value(model):
    return model.weight[0, 0].item()


def resumed_value(path):
    resume(path, model := net(-1))
    return value(model)


def files(folder):
    return {str(path): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def fill(path, metrics, **options):
    folder = CheckpointFolder(path, **options)
    for epoch, metric in enumerate(metrics):
        folder.save(net(epoch), epoch=epoch, metric=metric)
    return folder


def resumed(path, **options):
    (folder := CheckpointFolder(path, **options)).resume(net())
    return folder


def flip_weights(path, held):
    weights = net(held).weight.detach().numpy().tobytes()
    assert weights in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(weights, weights[::-1]))


def test_a_folder_remembers_its_mode(tmp_path):
    fill(tmp_path, [3, 0.1, 0.5], keep=1, mode="min")
    resumed(tmp_path).save(net(), epoch=3, metric=2)
    assert (CheckpointFolder(tmp_path).mode, CheckpointFolder(tmp_path).best_metric) == ("min", 0.1)
    with pytest.raises(WorkbenchError, match="mode='min', not 'max'"):
        CheckpointFolder(tmp_path, mode="max").resume(net())


def test_a_released_folder_carries_on_with_its_own_mode(tmp_path):
    folder = CheckpointFolder(shutil.copytree(RELEASED, tmp_path / "run", copy_function=shutil.copyfile), keep=2)
    for path in folder.path.iterdir():
        os.utime(path, (0, 0))
    model = net()
    assert folder.resume(model).next_epoch == 3
    folder.save(model, epoch=3, metric=2)
    assert sorted(os.listdir(folder.path)) == ["best.pth", "checkpoint-epoch0002.pth", "checkpoint-epoch0003.pth"]
    assert (folder.best_metric, resumed_value(folder.best), resumed_value(folder.path)) == (0.1, 1, 2)


def test_files_that_it_did_not_write_are_neither_replaced_deleted_nor_resumed(tmp_path):
    for name in ("best.pth", "checkpoint-epoch1.pth", "pretrained.pth"):
        torch.save(net(9).state_dict(), tmp_path / name)
    mine, folder = files(tmp_path), CheckpointFolder(tmp_path, keep=1)
    assert folder.resume(net()).path is None
    with pytest.raises(WorkbenchError, match=r"best\.pth.*overwrite=True"):
        folder.save(net(), epoch=0, metric=1)
    fill(tmp_path, [None] * 4, keep=1)
    torch.save({"model": net(9).state_dict(), "epoch": 50}, tmp_path / "other.pth")
    assert mine.items() < files(tmp_path).items()
    assert resumed_value(tmp_path) == 3


def test_another_programs_run_is_not_started_again(tmp_path):
    torch.save({"model": net(9).state_dict(), "epoch": 50}, tmp_path / "last.pth")
    with pytest.raises(WorkbenchError, match="another program's run"):
        CheckpointFolder(tmp_path).resume(net())


@pytest.mark.parametrize(("axis", "counts", "too_far"), [("epoch", [0, 1, 2], 4), ("step", [500, 1000, 1500], 2500)])
def test_a_script_that_loads_the_weights_itself_carries_the_run_on(tmp_path, axis, counts, too_far):
    for count, loss in zip(counts, [3, 0.1, 0.5], strict=True):
        CheckpointFolder(tmp_path, keep=1, mode="min").save(net(), **{axis: count}, metric=loss)
    assert CheckpointFolder(tmp_path).best_metric == 0.1
    with pytest.raises(WorkbenchError, match="not that run's next save"):
        CheckpointFolder(tmp_path).save(net(), **{axis: too_far})


@pytest.mark.parametrize("epoch", [0, 2, 5])
def test_a_second_run_is_refused_unless_it_is_to_replace_the_first(tmp_path, epoch):
    fill(tmp_path, [1, 9, 2])
    before = files(tmp_path)
    with pytest.raises(WorkbenchError, match="would start it again" if epoch <= 2 else "neither saved nor resumed"):
        CheckpointFolder(tmp_path).save(net(7), epoch=epoch, metric=0)
    assert files(tmp_path) == before
    CheckpointFolder(tmp_path, overwrite=True).save(net(7), epoch=epoch, metric=0)
    assert [resumed_value(path) for path in tmp_path.iterdir()] == [7, 7]


def test_two_runs_do_not_mix(tmp_path):
    first, second = fill(tmp_path / "a", [1, 2, 3]), fill(tmp_path / "b", [1])
    first.resume(model := net())
    with pytest.raises(WorkbenchError, match="in another"):
        second.save(model, epoch=3)
    shutil.copy(latest_checkpoint(first.path), second.path)
    with pytest.raises(WorkbenchError, match="different runs"):
        second.resume(net())


def test_the_last_save_is_resumed_after_going_back_or_counting_otherwise(tmp_path):
    folder = fill(tmp_path, [1, 9, 2, 3, 4])
    resume(folder.best, model := net())
    assert CheckpointFolder(tmp_path).save(model, epoch=2, step=200) == latest_checkpoint(tmp_path)
    assert folder.save(model, step=300) == CheckpointFolder(tmp_path).resume(net()).path
    assert save_checkpoint(tmp_path / "on-sigterm.pth", model, step=310) == folder.resume(net()).path


def test_a_damaged_last_save_is_passed_over_and_then_kept_aside(tmp_path):
    fill(tmp_path, [1, 2, 0])
    os.truncate(tmp_path / "checkpoint-epoch0002.pth", 500)
    folder, model = CheckpointFolder(tmp_path), net()
    with pytest.warns(UserWarning, match="Passing over"):
        assert folder.resume(model).next_epoch == 2
    with pytest.warns(UserWarning, match="moved to"):
        folder.save(model, epoch=2)
    assert (tmp_path / "checkpoint-epoch0002.pth.1.damaged").stat().st_size == 500
    assert folder.resume(net()).next_epoch == 3


def test_it_is_an_error_when_every_checkpoint_is_damaged(tmp_path):
    folder = fill(tmp_path, [None, None])
    os.truncate(tmp_path / "checkpoint-epoch0000.pth", 500)
    flip_weights(tmp_path / "checkpoint-epoch0001.pth", 1)
    for call in (folder.resume, lambda model: resume(tmp_path, model, missing_ok=True)):
        with pytest.raises(WorkbenchError, match=r"Every checkpoint .* is damaged"):
            call(net())


def test_a_new_run_starts_beside_data_that_is_no_checkpoint(tmp_path):
    (tmp_path / "tokens.bin").write_bytes(bytes(range(256)))
    with pytest.warns(UserWarning, match="tokens"):
        assert CheckpointFolder(tmp_path).resume(net()).path is None


def test_resuming_a_plain_folder_warns_if_a_later_file_is_less_far(tmp_path):
    os.utime(save_checkpoint(tmp_path / "e5.pth", net(), epoch=5), (0, 0))
    save_checkpoint(tmp_path / "e1.pth", net(), epoch=1)
    with pytest.warns(UserWarning, match="two runs"):
        assert resume(tmp_path, net()).next_epoch == 6


WRITERS = {
    "file": lambda path, n: save_checkpoint(path / "last.pth", net(n), epoch=n),
    "folder": lambda path, n: resumed(path, keep=1).save(net(n), epoch=n, metric=n),
    "new run": lambda path, n: CheckpointFolder(path, overwrite=True).save(net(n), epoch=9 - n, metric=n),
    "distributed": lambda path, n: save_distributed(path, net(n), epoch=n),
    "distributed run": lambda path, n: save_distributed(path / f"epoch-{n}", net(n), epoch=n),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_after_a_kill_at_any_point_the_old_or_the_new_one_resumes(tmp_path, writer):
    save, seen = WRITERS[writer], []
    for step in itertools.count():
        save(path := tmp_path / str(step), 1)
        was_killed = killed_at(step, lambda path=path: save(path, 2))
        seen.append(resumed_value(path))
        if writer == "folder":
            (folder := resumed(path, keep=1)).save(net(), epoch=3, metric=0)
            assert resumed_value(path / "best.pth") == folder.best_metric == seen[-1]
        save(path, 4)
        assert resumed_value(path) == 4
        if not was_killed:
            break
    assert seen == sorted(seen)
    assert set(seen) == {1, 2}


@pytest.mark.parametrize("writer", WRITERS)
def test_after_a_full_disk_the_old_one_resumes(tmp_path, writer):
    WRITERS[writer](tmp_path, 1)
    before = files(tmp_path)
    assert fails_cleanly_on_full_disk(3000, lambda: WRITERS[writer](tmp_path, 2))
    assert (files(tmp_path), resumed_value(tmp_path)) == (before, 1)


def test_a_file_replaces_only_its_own_kind(tmp_path):
    torch.save(net(9).state_dict(), path := tmp_path / "pretrained.pth")
    with pytest.raises(WorkbenchError, match="overwrite=True"):
        save_checkpoint(path, net(1))
    assert resumed_value(path) == 9
    os.truncate(save_checkpoint(path, net(1), overwrite=True), 600)
    assert resumed_value(save_checkpoint(path, net(2))) == 2
    released = shutil.copyfile(RELEASED / "best.pth", tmp_path / "old.pth")
    assert resumed_value(save_checkpoint(released, net(3))) == 3


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_save_replaces_only_its_own_kind_and_keeps_other_files(tmp_path):
    dcp.save({"model": net(9).state_dict()}, checkpoint_id=tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(WorkbenchError, match="overwrite=True"):
        save_distributed(tmp_path, net(1))
    assert resumed_value(tmp_path) == 9
    save_distributed(tmp_path, net(1), overwrite=True), save_distributed(tmp_path, net(2))
    assert (resumed_value(tmp_path), (tmp_path / "notes.txt").read_text()) == (2, "mine")


def test_a_flipped_shard_is_found_before_the_model_is_touched(tmp_path):
    for epoch in (1, 2):
        save_distributed(tmp_path / str(epoch), net(epoch), epoch=epoch)
    flip_weights(tmp_path / "2" / "__0_0.distcp", 2)
    with pytest.raises(WorkbenchError, match="checksum"):
        resume(tmp_path / "2", model := net(7))
    assert value(model) == 7
    with pytest.warns(UserWarning, match="Passing over"):
        assert resumed_value(tmp_path) == 1


def test_no_layer_and_no_moment_is_paired_by_guess(tmp_path):
    def model(head):
        return nn.ModuleDict({"encoder": nn.Linear(8, 8), head: nn.Linear(8, 8)})

    saved, same = model("mu"), model("mu")
    save_checkpoint(tmp_path / "w", saved, optimizer=torch.optim.Adam(saved.parameters()))
    with pytest.raises(WorkbenchError, match="logvar"):
        resume(tmp_path / "w", model("logvar"))
    with pytest.raises(WorkbenchError, match=r"'mu\.weight' where the saved one had 'encoder\.weight'"):
        resume(tmp_path / "w", same, optimizer=torch.optim.Adam([*same.mu.parameters(), *same.encoder.parameters()]))
