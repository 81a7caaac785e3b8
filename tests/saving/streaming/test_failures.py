import errno
import os
import shutil
import signal
import sys

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import workbench
from tests.saving.streaming.reading import assert_same_bits, read_folder
from workbench import Workbench, WorkbenchError, apply_to_checkpoint
from workbench.checkpoints.sharded import output


def stack(depth=4, width=16):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(depth)))


@pytest.fixture
def job(tmp_path):
    model = stack()
    save_file(model.state_dict(), tmp_path / "source.safetensors")
    wb = Workbench(model)
    wb.prune(amount=0.5, scope="global")

    def run(**options):
        source = tmp_path / "source.safetensors"
        return apply_to_checkpoint(wb.recipe, source, tmp_path / "out", **{"shard_size": 2200} | options)

    return run, model


def names_in(folder):
    return sorted(file.name for file in folder.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_killed_before_any_file_operation_it_leaves_nothing_complete_and_a_second_run_finishes(job, tmp_path):
    run, model = job
    resumed = 0
    for operations in range(1000):
        if (child := os.fork()) == 0:
            left = iter(range(operations))

            def count_down(event, arguments, left=left):
                if event in ("open", "os.rename", "os.mkdir", "os.remove") and "out" in str(arguments[0]):
                    next(left, None) is None and os.kill(os.getpid(), signal.SIGKILL)

            try:
                torch.set_num_threads(1)
                sys.addaudithook(count_down)
                run()
                os._exit(0)
            finally:
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        for folder in [*tmp_path.glob("out"), *tmp_path.rglob("model.safetensors.index.json")]:
            assert_same_bits(read_folder(folder if folder.is_dir() else folder.parent), model.state_dict())
        resumed += "Carried on" in repr(run())
        assert_same_bits(read_folder(tmp_path / "out"), model.state_dict())
        assert names_in(tmp_path) == ["out", "source.safetensors"]
        shutil.rmtree(tmp_path / "out")
        if status == 0:
            break
    assert 5 < resumed < operations


@pytest.fixture
def disk_fills_up(monkeypatch):
    """The second shard that is written meets a full disk. Gives the shards that were attempted."""
    write, attempts = output.write_safetensors, []

    def write_until_full(path, tensors, *others):
        attempts.append(list(tensors))
        checksums = write(path, tensors, *others)
        if len(attempts) == 2:
            os.truncate(path, 100)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return checksums

    monkeypatch.setattr(output, "write_safetensors", write_until_full)
    return attempts


def test_after_a_full_disk_only_the_unfinished_shards_are_written(job, tmp_path, disk_fills_up):
    run, model = job
    with pytest.raises(WorkbenchError, match=r"No space left.*run this again"):
        run()
    assert not (tmp_path / "out").exists()
    with pytest.raises(WorkbenchError):
        workbench.open_checkpoint(tmp_path / ".out.partial")
    run()
    assert disk_fills_up.count(disk_fills_up[0]) == 1
    assert_same_bits(read_folder(tmp_path / "out"), model.state_dict())
    assert "already wrote" in run().summary
    shard = next((tmp_path / "out").glob("model-*"))
    shard.write_bytes(shard.read_bytes()[:-8] + bytes(8))
    assert run().summary.startswith("Wrote")
    run(dtype="float16", shard_size="1MB")
    assert_same_bits(read_folder(tmp_path / "out"), model.half().state_dict())
    assert len(list((tmp_path / "out").glob("model-*"))) == 1


def test_shards_made_from_another_source_are_not_kept(job, tmp_path, disk_fills_up):
    run, model = job
    with pytest.raises(WorkbenchError):
        run()
    save_file({name: -tensor for name, tensor in stack().state_dict().items()}, tmp_path / "source.safetensors")
    assert "Carried on" not in repr(run())
    assert torch.equal(read_folder(tmp_path / "out")["0.bias"], -model[0].bias)


def test_too_little_disk_and_a_dry_run_write_nothing(job, tmp_path, monkeypatch):
    run, _ = job
    assert "Would write" in repr(run(dry_run=True))
    usage = shutil.disk_usage(tmp_path)._replace(free=3000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(WorkbenchError, match=r"needs .*kB, and its disk has 3\.0 kB free"):
        run()
    assert names_in(tmp_path) == ["source.safetensors"]


@pytest.mark.skipif(sys.platform == "win32", reason="has no such lock")
def test_two_runs_do_not_write_one_folder(job, tmp_path, monkeypatch):
    run, model = job
    write = output.write_safetensors

    def write_and_try_another_run(*arguments):
        with pytest.raises(WorkbenchError, match="Another run"):
            run()
        return write(*arguments)

    monkeypatch.setattr(output, "write_safetensors", write_and_try_another_run)
    run()
    assert_same_bits(read_folder(tmp_path / "out"), model.state_dict())


def with_nan():
    model = stack()
    model[3].weight.data[0, 0] = torch.nan
    return model


@pytest.mark.parametrize(
    ("edit", "source", "message"),
    [
        (lambda wb: wb.replace_head(3), stack, r"Step 2 .*replace_head.*cannot be streamed"),
        (lambda wb: wb.prune(amount=0.5, method="random"), stack, r"Step 2 .*method='random'"),
        (lambda wb: wb.prune(amount=0.5, scope="global", pattern="4x4"), stack, r"Step 2 .*scope='layer'"),
        (lambda wb: wb.prune(amount=0.5), lambda: stack(width=8), r"Step 2 .*shape \(16, 16\).*\(8, 8\)"),
        (lambda wb: wb.prune(amount=0.5), lambda: stack(depth=3), r"Step 2 .*no tensor '3.weight'"),
        (lambda wb: wb.prune(amount=0.5), lambda: stack(depth=5), r"Step 2 .*4 blocks.*has 5"),
        (lambda wb: wb.remove("1"), lambda: stack(depth=3), r"Step 2 .*4 blocks.*has 3"),
        (lambda wb: wb.slim("1", 0.5), lambda: stack(width=8), r"Step 2 .*slim.*shape"),
        (lambda wb: wb.slim("1", 0.5), lambda: stack().to(torch.float8_e4m3fn), r"Step 2 .*quantized"),
        (lambda wb: wb.prune(amount=0.5), with_nan, r"'3.weight' holds NaN"),
        (lambda wb: wb.prune(amount=0.5, scope="global"), with_nan, r"'3.weight' holds NaN"),
    ],
)
def test_a_refusal_names_the_step_and_the_cause_and_leaves_nothing(tmp_path, edit, source, message):
    wb = Workbench(stack(), torch.randn(2, 16))
    wb.freeze("0")
    edit(wb)
    with pytest.raises(WorkbenchError, match=message):
        apply_to_checkpoint(wb.recipe, source().state_dict(), tmp_path / "out")
    assert names_in(tmp_path) == []


def test_a_result_that_was_damaged_by_hand_is_refused(tmp_path):
    wb = Workbench(stack(), torch.randn(2, 16))
    wb.prune(amount=0.5)
    wb.slim("1", 0.5)
    wb.remove("3")
    for number, step in enumerate(wb.recipe):
        for key in {"expects", "kept", "tensors", "renamed", "removed"} & step.result.keys():
            for junk in (7, [[-1]], {"shapes": {"0.weight": 1}}):
                data = wb.recipe.to_dict()
                data["steps"][number]["result"][key] = junk
                with pytest.raises(WorkbenchError, match=f"Step {number + 1}"):
                    apply_to_checkpoint(data, stack().state_dict(), tmp_path / "out")
    assert names_in(tmp_path) == []


def test_a_config_does_not_make_another_models_checkpoint_acceptable(llama, tmp_path):
    model, _, source = llama
    model.config.num_hidden_layers += 1
    for other in (type(model)(model.config), stack()):
        wb = Workbench(other)
        wb.prune(amount=0.5)
        with pytest.raises(WorkbenchError, match=r"Step 1 .*has no tensor"):
            apply_to_checkpoint(wb.recipe, source, tmp_path / "out")
    assert names_in(tmp_path) == ["source"]


def test_the_output_may_not_touch_the_source(llama, tmp_path):
    source, recipe = llama[2], workbench.Recipe()
    (tmp_path / "link").symlink_to(source)
    before = names_in(source)
    for out in (source, source / "pruned", tmp_path / "link", source / "config.json"):
        with pytest.raises(WorkbenchError, match="would change the source"):
            apply_to_checkpoint(recipe, source, out)
    assert names_in(source) == before
