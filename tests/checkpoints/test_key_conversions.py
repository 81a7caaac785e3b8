"""transformers' layouts, checked against the files that it writes itself."""

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

from tests.saved_folders import QUICK, build
from workbench import diff
from workbench.checkpoints.key_conversions import in_file_layout, in_module_layout
from workbench.checkpoints.stored import in_memory
from workbench.model.structure.tree import Tree


def through(convert, model, tensors):
    result = convert(Tree(model), {name: in_memory(tensor) for name, tensor in tensors.items()})
    return {name: tensor.read() for name, tensor in result.tensors.items()}


@pytest.mark.parametrize("name", QUICK)
def test_files_convert_to_modules_and_back(tmp_path, name):
    model = build(name, seed=0)
    model.save_pretrained(tmp_path)
    written, state = safetensors.torch.load_file(tmp_path / "model.safetensors"), dict(model.state_dict())
    read = through(in_module_layout, model, written)
    assert_close(read, {key: state[key] for key in read}, rtol=0, atol=0)
    assert_close(through(in_file_layout, model, read), written, rtol=0, atol=0)
    assert_close(through(in_module_layout, model, state), state, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["mixtral", "detr", "marian"])
def test_a_folder_equals_its_model_until_that_changes(tmp_path, name):
    model = build(name, seed=0)
    model.save_pretrained(tmp_path / "saved")
    torch.save(model.state_dict(), tmp_path / "state.pth")
    assert diff(tmp_path / "saved", model).identical
    assert diff(tmp_path / "state.pth", tmp_path / "saved").identical
    key, parameter = [each for each in model.named_parameters() if ".layers." in each[0] and each[1].ndim > 1][-1]
    parameter.detach().view(-1)[-1] += 1
    found = diff(model, tmp_path / "saved")
    assert (found.changed, found.added, found.removed) == ([key], [], [])
