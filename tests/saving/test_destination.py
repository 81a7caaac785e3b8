"""Nothing of the user's is destroyed by a save, and a save is whole or absent."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import LlamaConfig, LlamaForCausalLM

from tests.disasters import fails_cleanly_on_full_disk, killed_at
from tests.models import mlp, snapshot
from workbench import Workbench, WorkbenchError, apply_to_checkpoint, open_checkpoint, restore


def contents(folder):
    return {str(file.relative_to(folder)): file.is_file() and file.read_bytes() for file in folder.rglob("*")}


def savers(tmp_path):
    """Ways to save the model as it is now, which differ in their files."""
    save_file(mlp().state_dict(), source := tmp_path / "source.safetensors")
    return {
        "memory": lambda wb, folder, **options: wb.save(folder, **options),
        "stream": lambda wb, folder, **options: apply_to_checkpoint(
            wb.recipe, source, folder, shard_size=600, **options
        ),
    }


@pytest.mark.parametrize(("first", "second"), list(itertools.product(["memory", "stream"], repeat=2)))
def test_a_kill_at_any_step_leaves_the_old_model_or_the_new_and_the_users_files(tmp_path, first, second):
    save, old, new = savers(tmp_path), Workbench(mlp()), Workbench(mlp())
    old.prune(amount=0.5)
    new.prune(amount=0.75)
    new.freeze("0")
    save[second](new, tmp_path / "fresh")
    states, outcomes = [snapshot(old.model), snapshot(new.model)], set()
    for step in itertools.count():
        save[first](old, folder := tmp_path / str(step))
        (folder / "notes.txt").write_text("mine")
        if not killed_at(step, lambda folder=folder: save[second](new, folder)):
            break
        outcomes.add(states.index(snapshot(restore(folder, mlp()))))
        save[second](new, folder)
        assert contents(folder) == contents(tmp_path / "fresh") | {"notes.txt": b"mine"}
    assert outcomes == {0, 1}


@pytest.mark.parametrize("how", ["memory", "stream"])
def test_a_full_disk_keeps_the_earlier_save(tmp_path, how):
    save, wb = savers(tmp_path)[how], Workbench(mlp())
    save(wb, tmp_path / "out")
    wb.prune(amount=0.5)
    save(wb, tmp_path / "fresh")
    for size in {file.stat().st_size for file in (tmp_path / "fresh").iterdir()}:
        assert fails_cleanly_on_full_disk(size - 1, lambda: save(wb, tmp_path / "out"))
        assert snapshot(restore(tmp_path / "out", mlp())) == snapshot(mlp())


@pytest.mark.parametrize("how", ["memory", "stream"])
@pytest.mark.parametrize("name", ["model.safetensors", "recipe.yaml", "surgery.json", "pytorch_model.bin"])
def test_someone_elses_file_is_replaced_or_hidden_only_with_overwrite(tmp_path, how, name):
    save, wb, folder = savers(tmp_path)[how], Workbench(mlp()), tmp_path / "out"
    save(wb, folder)
    (folder / name).write_bytes((tmp_path / "source.safetensors").read_bytes())
    wb.prune(amount=0.5)
    before = contents(folder)
    with pytest.raises(WorkbenchError, match="overwrite=True"):
        save(wb, folder)
    assert contents(folder) == before
    save(wb, folder, overwrite=True)
    assert snapshot(restore(folder, mlp())) == snapshot(wb.model)
    assert torch.equal(open_checkpoint(folder)["0.weight"], wb.model[0].weight)


@pytest.mark.parametrize("shard_size", ["1GB", "5KB"])
def test_the_folder_that_transformers_loaded_from_is_never_written_over(tmp_path, shard_size):
    config = LlamaConfig(
        vocab_size=40, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=4
    )
    LlamaForCausalLM(config).save_pretrained(tmp_path / "base", max_shard_size=shard_size)
    (tmp_path / "link").symlink_to(tmp_path / "base")
    wb, before = Workbench(LlamaForCausalLM.from_pretrained(tmp_path / "base")), contents(tmp_path / "base")
    wb.add_lora(rank=2)
    for name, changed_only in itertools.product(["base", "link"], [False, True]):
        with pytest.raises(WorkbenchError, match="depends on"):
            wb.save(tmp_path / name, changed_only=changed_only, overwrite=True)
    assert contents(tmp_path / "base") == before


@pytest.mark.parametrize(
    "save", [lambda m, to: Workbench(m).save(to), lambda m, to: save_file(m.state_dict(), to / "model.safetensors")]
)
def test_changes_never_replace_the_weights_that_they_need_however_those_were_loaded(tmp_path, save):
    save(mlp().bfloat16(), tmp_path)
    model, before = mlp(), contents(tmp_path)
    model.load_state_dict(load_file(tmp_path / "model.safetensors"))
    wb = Workbench(model)
    wb.add_lora(rank=2)
    with pytest.raises(WorkbenchError, match="depends on"):
        wb.save(tmp_path, changed_only=True, overwrite=True)
    assert contents(tmp_path) == before
    for _ in range(2):
        wb.save(tmp_path / "adapter", changed_only=True)


def test_a_file_that_a_step_loaded_is_kept_unless_it_is_the_earlier_save(tmp_path):
    save_file(mlp().state_dict(), tmp_path / "model.safetensors")
    wb = Workbench(mlp())
    wb.load(tmp_path / "model.safetensors")
    with pytest.raises(WorkbenchError, match="depends on"):
        wb.save(tmp_path, overwrite=True)
    wb.save(tmp_path / "run")
    wb.load(tmp_path / "run")
    wb.save(tmp_path / "run")


def test_a_stream_never_replaces_its_source_or_its_recipe(tmp_path):
    wb = Workbench(mlp())
    wb.save(tmp_path / "a")
    (tmp_path / "b").mkdir()
    os.link(tmp_path / "a/model.safetensors", tmp_path / "b/model.safetensors")
    before = contents(tmp_path)
    for recipe, source, out in [
        (wb.recipe, tmp_path / "a/model.safetensors", "a"),
        (wb.recipe, tmp_path / "a", "b"),
        (tmp_path / "a/recipe.yaml", mlp(), "a"),
    ]:
        with pytest.raises(WorkbenchError, match="depends on"):
            apply_to_checkpoint(recipe, source, tmp_path / out, overwrite=True)
    assert contents(tmp_path) == before


def test_ranks_that_save_into_one_folder_at_once_take_turns(tmp_path):
    benches = [Workbench(mlp()) for _ in range(4)]
    for amount in (0.25, 0.5):
        for wb in benches:
            wb.prune(amount=amount)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda wb: wb.save(tmp_path / "out"), benches))
        assert snapshot(restore(tmp_path / "out", mlp())) == snapshot(benches[0].model)


def test_a_save_does_not_take_the_file_of_a_running_autosave(tmp_path):
    wb = Workbench(mlp(), autosave=tmp_path / "recipe.yaml")
    wb.prune(amount=0.5)
    with pytest.raises(WorkbenchError, match="autosave"):
        wb.save(tmp_path, overwrite=True)
    wb.freeze()
    assert os.listdir(tmp_path) == ["recipe.yaml"]
    assert "freeze" in (tmp_path / "recipe.yaml").read_text()
