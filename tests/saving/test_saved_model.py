import copy
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import workbench
from tests.models import convnet, gpt2, images, mlp, snapshot, tokens, train
from tests.saving import stored_model
from workbench import Workbench, WorkbenchError

DATA = Path(__file__).parent / "data"


def test_a_version_1_model_still_opens_whole():
    model = workbench.restore(DATA / "saved-v1", convnet(seed=5).eval())
    recorded = safetensors.torch.load_file(DATA / "saved-v1-outputs.safetensors")
    torch.testing.assert_close(model(recorded["inputs"]), recorded["outputs"])
    stem = snapshot(model.stem)["tensors"]
    train(model.train(), images(), torch.optim.AdamW(model.parameters(), 0.1))
    assert snapshot(model.stem)["tensors"] == stem
    assert (model.blocks[1].conv1.weight == 0).float().mean() == 0.5


def test_ties_and_dtype_come_back(tmp_path):
    wb = Workbench(gpt2().bfloat16(), tokens())
    wb.prune(amount=0.5)
    wb.save(tmp_path)
    assert snapshot(workbench.restore(tmp_path, gpt2()))["tensors"] == snapshot(wb.model)["tensors"]
    restored = workbench.restore(tmp_path, gpt2())
    assert restored.lm_head.weight is restored.transformer.wte.weight


def test_it_restores_onto_the_meta_device(tmp_path):
    wb = Workbench(convnet().eval(), images())
    wb.replace_head(2)
    wb.save(tmp_path)
    with torch.device("meta"):
        empty = convnet().eval()
    assert torch.equal(workbench.restore(tmp_path, empty)(images()), wb.model(images()))


def cut_short(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-10])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (cut_short, "truncated"),
        (lambda folder: (folder / "recipe.yaml").unlink(), "lacks 'recipe.yaml'"),
        (lambda folder: shutil.copy(DATA / "saved-v1/model.safetensors", folder), "different saves"),
    ],
)
def test_a_damaged_folder_changes_nothing(tmp_path, damage, message):
    wb = Workbench(mlp())
    wb.replace_head(2)
    wb.save(tmp_path)
    damage(tmp_path)
    model = mlp()
    with pytest.raises(WorkbenchError, match=message):
        workbench.restore(tmp_path, model)
    assert snapshot(model) == snapshot(mlp())


def test_another_architecture_is_refused(tmp_path):
    wb = Workbench(mlp())
    wb.replace("1", nn.GELU)
    wb.save(tmp_path)
    other = mlp()[:3]
    with pytest.raises(WorkbenchError, match=r"model lacks '4\."):
        workbench.restore(tmp_path, other)
    assert type(other[1]) is nn.ReLU


@pytest.mark.parametrize("through_a_file", [False, True])
def test_a_second_workbench_saves_for_the_original_and_for_what_it_was_given(tmp_path, through_a_file):
    first = Workbench(convnet().eval(), images())
    first.replace(nn.ReLU, nn.GELU)
    first.slim(amount=0.25)
    first.remove("blocks.2")
    first.save(tmp_path / "a")
    model = workbench.restore(tmp_path / "a", convnet().eval()) if through_a_file else first.model
    starts = [convnet().eval(), copy.deepcopy(model), workbench.restore(tmp_path / "a", convnet().eval())]
    second = Workbench(model, images())
    second.remove("blocks.0")
    second.save(tmp_path / "b")
    for start in starts:
        assert torch.equal(workbench.restore(tmp_path / "b", start)(images()), model(images()))


def test_version_1_knows_only_the_classes_of_layers_without_tensors_and_warns_of_another():
    model = stored_model.build()
    model.blocks[0][1] = nn.Tanh()
    with pytest.warns(UserWarning, match="where this one has a Tanh"):
        workbench.restore(DATA / "stored-v1/masks", model)


def test_all_files_get_the_usual_permissions(tmp_path):
    Workbench(mlp()).save(tmp_path)
    (tmp_path / "plain").touch()
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1
