import math
import os

import pytest
import torch

import workbench
from workbench import WorkbenchError
from workbench.cli import main
from workbench.training.timeline import history


def weights(**shapes):
    return {f"{name}.weight": torch.randn(shape) for name, shape in (shapes or {"a": (4, 4), "b": (4, 4)}).items()}


def save(folder, name, state=None, **extras):
    torch.save({"model": state or weights(), **extras}, folder / name)
    return folder / name


def test_every_figure_equals_one_worked_out_from_the_tensors(tmp_path):
    torch.manual_seed(0)
    states = []
    for index, step in enumerate([0, 10, 15, 35, 40, 50]):
        state = weights(a=(9, 9), b=(9, 9)) | {"a.bias": torch.randn(9).half(), "a.running_var": torch.rand(9) * 99}
        state = {name: value * (torch.rand(value.shape) > 0.3) for name, value in state.items()}
        state["b.weight"][0, :2] = math.nan if index == 3 else 1
        states.append(state)
        save(tmp_path, f"{9 - index}.pt", state, step=step)
    run = workbench.timeline(tmp_path)
    table = run.table()
    for layer, names in {"a": ["a.weight", "a.bias"], "b": ["b.weight"]}.items():
        flat = torch.stack([torch.cat([state[name].flatten().double() for name in names]) for state in states])
        norms = flat.norm(dim=1)
        change = torch.cat([torch.tensor([math.nan]), flat.diff(dim=0).norm(dim=1) / norms[:-1]])
        expected = {"norm": norms, "growth": norms / norms[0], "zeros": (flat == 0).double().mean(1), "change": change}
        expected |= {"speed": change / torch.tensor([1, 10, 5, 20, 5, 10]), "nonfinite": flat.isnan().sum(1)}
        for name, values in expected.items():
            assert table.xs(layer, level="layer")[name].tolist() == pytest.approx(values.tolist(), nan_ok=True), name
    assert run.first_nonfinite == (35, ["b"])
    assert run.diff(15).most_moved()["a"] == pytest.approx(table.loc[(15, "a"), "change"])
    assert run.diff(15, since=0).a == str(tmp_path / "9.pt")
    with pytest.raises(WorkbenchError, match="no checkpoint at step 16"):
        run.diff(16)


def test_layers_that_come_go_and_change_shape(tmp_path):
    save(tmp_path, "1.pt", weights(stem=(4, 4), gone=(5, 5), head=(9, 4)))
    save(tmp_path, "2.pt", weights(stem=(4, 4), new=(3, 3), head=(2, 4)))
    save(tmp_path, "10.pt", weights(stem=(4, 4), new=(3, 3), head=(2, 4)))
    run = workbench.timeline(tmp_path)
    assert (run.steps, run.layers) == ([1, 2, 10], ["stem", "new", "gone", "head"])
    assert run.table().loc[2, "status"].to_dict() == {"stem": "compared", "new": "new", "head": "reshaped"}
    assert run.table("change").loc["head"].isna().tolist() == [True, True, False]
    assert "1 reshaped, 1 new, 1 removed" in repr(run)


def test_nan_counts_in_running_statistics_and_a_constant_mask_does_not(tmp_path):
    for step, variance in enumerate([1, 1, math.inf, math.inf]):
        buffers = {"attention.mask": torch.full((2, 2), -math.inf), "norm.running_var": torch.ones(2) * variance}
        save(tmp_path, f"step{step}.pt", weights() | buffers)
    run = workbench.timeline(tmp_path)
    assert run.first_nonfinite == (2, ["norm"])
    assert "'attention.mask' never change" in repr(run)


def test_damaged_files_are_left_out_by_name_and_a_copy_stands_in(tmp_path):
    states = [weights(a=(64, 64)) for _ in range(4)]
    paths = [save(tmp_path, f"epoch_{epoch}.pt", state, epoch=epoch) for epoch, state in enumerate(states)]
    save(tmp_path, "best.pt", states[2], epoch=2)
    os.truncate(paths[3], 900)
    for path in paths[1:3]:  # the header is whole, so only reading the values shows it
        data = bytearray(path.read_bytes())
        data[8000] ^= 1
        path.write_bytes(data)
    run = workbench.timeline(tmp_path)
    assert ([path.name for path in run.paths], set(run.skipped)) == (["epoch_0.pt", "best.pt"], set(paths[1:]))
    assert run.table("change").loc["a", 2] == pytest.approx(workbench.diff(states[0], states[2]).most_moved()["a"])
    assert "3 left out · no NaN in the weights that were read" in repr(run)


def test_a_running_job_may_delete_and_save_over_checkpoints(tmp_path, monkeypatch):
    paths, compare = [save(tmp_path, f"{step}.pt", step=step) for step in range(3)], history.compare
    monkeypatch.setattr(history, "compare", lambda a, b: (paths[0].unlink(missing_ok=True), compare(a, b))[1])
    run = workbench.timeline(tmp_path)
    assert run.table("change").loc["a"].isna().tolist() == [True, True, False]
    save(tmp_path, "2.pt", step=3, more=1)
    with pytest.raises(WorkbenchError, match="was saved over"):
        run.diff(2)


@pytest.mark.parametrize(
    ("files", "axis", "steps"),
    [
        ({"resnet50_ep2_acc0.91.pt": {}, "resnet50_ep10_acc0.7.pt": {}}, "epoch", [2, 10]),
        ({"iter_900.pt": {}, "iter_1000.pt": {}}, "step", [900, 1000]),
        ({"b.pt": {"epoch": 0, "step": 7}, "a.pt": {"epoch": 1}}, "epoch", [0, 1]),
        ({"b.pt": {"epoch": 0, "step": 7}, "c.pt": {"epoch": 0}, "a.pt": {"epoch": 1}}, "checkpoint", [0, 1, 2]),
        ({"b.pt": {"epoch": 0, "step": 7}, "a.pt": {"epoch": 1, "step": 3}}, "epoch", [0, 1]),
        ({"b.pt": {"epoch": 0, "step": 7}, "a.pt": {"epoch": 1, "step": 7}}, "epoch", [0, 1]),
    ],
)
def test_the_order_is_that_of_the_run(tmp_path, files, axis, steps):
    paths = [save(tmp_path, name, **extras) for name, extras in files.items()]
    run = workbench.timeline(tmp_path)
    assert (run.axis, run.steps, run.paths) == (axis, steps, paths)


def test_only_a_number_that_varies_between_names_is_a_place_in_the_run(tmp_path):
    paths = [save(tmp_path, f"resnet50_{name}_fp16.pt") for name in ("9_0.7", "10_0.65", "best")]
    for step in (9, 10):
        torch.save({"state": {0: {"exp_avg": torch.ones(2)}}, "param_groups": []}, tmp_path / f"adam_{step}.pt")
    run = workbench.timeline(tmp_path)
    assert (run.steps, list(run.skipped)) == ([9, 10], paths[2:])
    for name in ("critic_9.pt", "critic_10.pt"):
        save(tmp_path, name)
    with pytest.raises(WorkbenchError, match="several series"):
        workbench.timeline(tmp_path)


def test_what_cannot_be_put_in_order_is_refused_and_a_list_settles_it(tmp_path):
    paths = [save(tmp_path, name) for name in ("warm.pt", "tuned.pt")]
    with pytest.raises(WorkbenchError, match="Pass a list"):
        workbench.timeline(tmp_path)
    assert workbench.timeline(paths).paths == paths
    save(tmp_path, "epoch=1.ckpt", epoch=1)
    assert set(workbench.timeline(tmp_path).skipped) == set(paths)
    save(tmp_path, "epoch=1-v1.ckpt", epoch=1)
    with pytest.raises(WorkbenchError, match=r"both at epoch 1.*more than one run"):
        workbench.timeline(tmp_path)


def test_a_folder_with_no_run_or_several_is_refused(tmp_path):
    with pytest.raises(WorkbenchError, match="holds no checkpoint"):
        workbench.timeline(tmp_path)
    with pytest.raises(WorkbenchError, match="does not exist"):
        workbench.timeline(tmp_path / "run")
    for version in ("version_0", "version_1"):
        (folder := tmp_path / version / "checkpoints").mkdir(parents=True)
        save(folder, "epoch=0.ckpt")
    with pytest.raises(WorkbenchError, match=r"several runs.*version_0.*version_1"):
        workbench.timeline(tmp_path)


def test_the_command_prints_the_run(tmp_path, capsys):
    for step in (1, 2):
        save(tmp_path, f"{step}.pt", step=step, loss=step / 8)
    assert main(["timeline", str(tmp_path)]) == 0
    assert capsys.readouterr().out.strip() == repr(workbench.timeline(tmp_path))
    assert main(["timeline", "--csv", str(tmp_path / "1.pt"), str(tmp_path / "2.pt")]) == 0
    assert capsys.readouterr().out.count("\n") == 5


def test_a_glob_of_one_series_is_sorted_and_any_other_list_is_not(tmp_path):
    for step in (10, 20, 100):
        save(tmp_path, f"checkpoint-{step}.pt", state := weights(), step=step)
    save(tmp_path, "best.pt", state, step=100)
    run = workbench.timeline(sorted(tmp_path.iterdir()))
    assert (run.axis, run.steps, list(run.duplicates)) == ("step", [10, 20, 100], [tmp_path / "best.pt"])
    stages = [save(tmp_path, "stage1.pt", step=50), save(tmp_path, "stage2.pt", step=5)]
    assert workbench.timeline(stages).paths == stages
    assert "not that of their steps" in repr(workbench.timeline(stages))


def test_a_list_joins_the_folders_of_a_resumed_run_with_their_logs(tmp_path):
    for version, steps in enumerate([(2, 4), (6, 10)]):
        (folder := tmp_path / f"version_{version}" / "checkpoints").mkdir(parents=True)
        for step in steps:
            save(folder, f"step={step}.ckpt", global_step=step)
        (folder.parent / "metrics.csv").write_text("step,loss\n" + "".join(f"{at - 1},{at / 8}\n" for at in steps))
    run = workbench.timeline([tmp_path / "version_0", folder])
    assert run.steps == [2, 4, 6, 10]
    assert run.metrics()["loss"].to_dict() == {2: 0.25, 4: 0.5, 6: 0.75, 10: 1.25}


def test_layers_that_stop_moving_are_named_and_frozen_ones_are_not(tmp_path):
    for step in range(1, 5):
        values = {"frozen": 1, "dead": min(step, 2), "paused": step // 2, "fine": step}
        save(tmp_path, f"{step}.pt", {f"{name}.weight": torch.ones(2) * x for name, x in values.items()}, step=step)
    assert [line for line in repr(workbench.timeline(tmp_path)).splitlines() if "stopped" in line] == [
        "1 layer stopped moving by step 2: 'dead'."
    ]


@pytest.mark.parametrize(
    ("text", "is_read"),
    [("\ufeffepoch, loss\r\n0, 0.5\r\n1, 0.25\r\n", True), ("epoch;loss\n0;0,5\n", False), ("", False)],
)
def test_a_log_from_a_spreadsheet_is_read_or_named(tmp_path, text, is_read):
    for epoch in (0, 1):
        save(tmp_path, f"{epoch}.pt", epoch=epoch, tokens=10**400)
    (tmp_path / "summary.csv").write_bytes(text.encode())
    run = workbench.timeline(tmp_path)
    assert run.metrics().to_dict() == ({"loss": {0: 0.5, 1: 0.25}} if is_read else {})
    assert ("No metrics were read from" in repr(run)) != is_read
