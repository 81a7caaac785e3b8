"""data/saved-v2 and data/streamed-v2 are what `write_examples` gave. Every later release must read them."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import workbench
from workbench import Workbench, WorkbenchError, open_checkpoint, restore

DATA = Path(__file__).parent / "data"
X = torch.tensor([[1.0, -2.0]])


def original():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2, eps=1e-30), nn.ReLU(), nn.Linear(2, 2))
    model.register_buffer("edges", torch.zeros(2, 2).to_sparse())
    for parameter in model.parameters():
        parameter.data.copy_(torch.arange(1, parameter.numel() + 1).view_as(parameter))
    return model


def write_examples(folder):
    wb = Workbench(original())
    del wb.model.edges
    source = {name: tensor.clone() for name, tensor in wb.model.state_dict().items()}
    wb.prune("0", amount=0.5)
    wb.freeze("1")
    wb.set_rates(0.25)
    workbench.apply_to_checkpoint(wb.recipe, source, folder / "streamed-v2", shard_size=48, rename_output={"^3": "fc"})
    wb.freeze_rows("3", [0])
    workbench.surgery.replace(wb.model, "2", nn.LeakyReLU(0.5))
    wb.model.register_buffer("edges", torch.eye(2).to_sparse())
    wb.model.eval()
    wb.save(folder / "saved-v2")


def start_for(name):
    model = original()
    if name == "streamed-v2":
        del model.edges
    return model


@pytest.mark.parametrize(("name", "output"), [("saved-v2", [-1, 0]), ("streamed-v2", [3, 8])])
def test_version_2_opens_whole(name, output):
    model = restore(DATA / name, start_for(name))
    assert model(X).tolist() == [output]
    assert workbench.surgery.get_masks(model)["0.weight"].tolist() == [[False, False], [True, True]]
    assert (model.training, model[1].weight.requires_grad) == (name == "streamed-v2", False)
    assert not model.train()[1].training
    assert {group["lr"] for group in Workbench(model).param_groups()} == {0.25}
    if name == "saved-v2":
        model(X).sum().backward()
        assert model[3].weight.grad.any(1).tolist() == [False, True]
        assert model.edges.to_dense().tolist() == [[1, 0], [0, 1]]


def everything(model):
    tensors = {name: tensor.to_dense().tolist() for name, tensor in model.state_dict().items()}
    masks = {name: mask.tolist() for name, mask in workbench.surgery.get_masks(model).items()}
    flags = [each.requires_grad for each in model.parameters()], [each.training for each in model.modules()]
    return str(model), tensors, masks, flags


@pytest.mark.parametrize("name", ["saved-v2", "streamed-v2"])
def test_a_changed_byte_in_any_file_gives_the_same_model_or_an_error(tmp_path, name):
    folder, refused = shutil.copytree(DATA / name, tmp_path / name), set()
    expected, chance = everything(restore(folder, start_for(name))), random.Random(0)
    for file in sorted(folder.iterdir()):
        whole = file.read_bytes()
        for position in [len(whole) - 1, *chance.sample(range(len(whole)), 25)]:
            file.write_bytes(whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :])
            model = start_for(name)
            try:
                assert everything(restore(folder, model)) == expected
            except WorkbenchError:
                assert everything(model) == everything(start_for(name))
                refused.add(file.name)
        file.write_bytes(whole)
    assert refused == {file.name for file in folder.iterdir()} - {"model.safetensors.index.json"}


@pytest.mark.parametrize("version", ["saved-v1", "saved-v2"])
@pytest.mark.parametrize("name", ["model.safetensors", "surgery.safetensors"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b"",
        lambda b: b[:-9],
        lambda b: bytes(len(b)),
        lambda b: b"<html>",
        lambda b: b"version https://git-lfs",
    ],
)
def test_a_damaged_file_gets_the_message_that_open_checkpoint_gives(tmp_path, version, name, damage):
    file = shutil.copytree(DATA / version, tmp_path / version) / name
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(WorkbenchError) as opening:
        open_checkpoint(file)
    with pytest.raises(WorkbenchError) as restoring:
        restore(file.parent, original())
    assert str(restoring.value) == str(opening.value)


def test_other_line_endings_and_a_comment_are_no_damage_but_another_step_is(tmp_path):
    folder = shutil.copytree(DATA / "saved-v2", tmp_path / "model")
    for file in (folder / "recipe.yaml", folder / "surgery.json"):
        file.write_text("# mine\n" * (file.suffix == ".yaml") + file.read_text(), "utf-8-sig", newline="\r\n")
    Workbench(restore(folder, original())).save(tmp_path / "other")
    shutil.copy(tmp_path / "other/recipe.yaml", folder)
    with pytest.raises(WorkbenchError, match="not the recipe that was recorded"):
        restore(folder, original())


def test_a_later_version_and_a_missing_manifest_are_named(tmp_path):
    manifest = shutil.copytree(DATA / "saved-v2", tmp_path / "model") / "surgery.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 3}))
    with pytest.raises(WorkbenchError, match=r"version 3.*Upgrade"):
        restore(manifest.parent, original())
    manifest.unlink()
    with pytest.raises(WorkbenchError, match=r"lacks 'surgery\.json'"):
        restore(manifest.parent, original())


def test_a_save_of_version_1_is_replaced_like_any_earlier_save(tmp_path):
    folder = shutil.copytree(DATA / "saved-v1", tmp_path / "model")
    Workbench(original()).save(folder)
    assert everything(restore(folder, original())) == everything(original())
