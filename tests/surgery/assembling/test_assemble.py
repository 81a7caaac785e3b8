import copy

import pytest
import torch
from torch import nn

import workbench
from tests.surgery.models import build, run, state, train
from workbench import Workbench, WorkbenchError

REGRESSOR = {"num_input_channels": 8, "num_output_channels": 16, "kernel_size": 3, "stride": 2, "padding": 1}
ADAPTATIONS = {
    "reg": {"key": "ConvReg", "kwargs": REGRESSOR},
    "flat": {"key": "Flatten", "kwargs": {}},
    "layer1.mix": {"key": "Conv2d", "kwargs": {"in_channels": 8, "out_channels": 8, "kernel_size": 1}},
}
CONFIGS = [
    {"sequential": ["stem", "layer1"], "frozen_modules": ["stem"]},
    {"sequential": ["stem.0", "layer1.1", "+reg", "layer2.1", "pool", "+flat", "fc"], "frozen_modules": ["layer2"]},
    {"sequential": ["stem", "layer1.0", "+layer1.mix", "layer1.-1"], "frozen_modules": ["layer1.0.conv1", "fc"]},
    {"sequential": [], "frozen_modules": ["instance(BatchNorm2d)", "layer1.-1"]},
    {"frozen_modules": ["fc"], "forward_hook": {"input": [], "output": ["fc"]}, "requires_grad": True},
]


def trainable(model):
    return [name for name, parameter in model.named_parameters() if parameter.requires_grad]


@pytest.fixture
def wb():
    return Workbench(*build("net"))


@pytest.fixture
def inputs():
    return build("net")[1]


@pytest.mark.parametrize("config", CONFIGS)
def test_a_config_gives_what_torchdistill_gives(config, wb, inputs):
    from torchdistill.models.util import redesign_model

    config = {**config, "adaptations": ADAPTATIONS}
    torch.manual_seed(3)
    theirs = redesign_model(copy.deepcopy(wb.model), config, "student")
    ours = wb.assemble(config, seed=3).model
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert trainable(ours) == trainable(theirs)
    for training in (True, False):
        assert torch.equal(run(ours.train(training), inputs), run(theirs.train(training), inputs))


def test_instance_also_works_together_with_sequential(wb):
    config = {"sequential": ["stem", "+reg"], "adaptations": ADAPTATIONS, "frozen_modules": ["instance(BatchNorm2d)"]}
    assert trainable(wb.assemble(config).model) == ["stem.0.weight", "stem.0.bias", "reg.conv.weight", "reg.conv.bias"]


def test_a_list_keeps_its_order_and_nested_names_and_leaves_the_original(wb, inputs):
    model, before = wb.model, state(wb.model)
    student = wb.assemble(["stem", "layer1.1", nn.Tanh(), "layer1.0", "layer2.0"], frozen="stem").model
    expected = model.layer2[0](model.layer1[0](model.layer1[1](model.stem(*inputs)).tanh()))
    assert torch.equal(run(student, inputs), expected)
    assert set(student.state_dict()) < set(model.state_dict())
    train(student, inputs)
    assert state(student.stem)["values"] == state(model.stem)["values"]
    assert state(model) == before


def test_shared_parts_train_and_freeze_the_original(wb, inputs):
    before = wb.model.layer1[0].conv1.weight.clone()
    student = wb.assemble(["stem", "layer1.0"], frozen="stem", share=True).model
    train(student, inputs)
    assert not torch.equal(wb.model.layer1[0].conv1.weight, before)
    assert state(student.layer1[0])["values"] == state(wb.model.layer1[0])["values"]
    assert not wb.model.stem[0].weight.requires_grad


def test_a_later_part_is_tried_on_what_it_gets_and_adapters_take_the_dtype():
    model, (images,) = build("net")
    student = Workbench(model.double(), images.double()).assemble(["layer2", nn.Conv2d(16, 4, 1)])
    assert student.model.conv2d.weight.dtype == torch.float64
    assert student.layers().loc["conv2d", "output_shape"] == (2, 4, 4, 4)


def test_masks_come_along(wb, inputs):
    wb.prune("layer1", amount=0.5)
    student = wb.assemble(["stem", "layer1"]).model
    train(student, inputs)
    assert torch.equal(student.layer1[0].conv1.weight == 0, wb.model.layer1[0].conv1.weight == 0)


@pytest.mark.parametrize("changed_only", [False, True])
def test_code_and_saved_files_rebuild_the_student_from_the_original(changed_only, wb, inputs, tmp_path):
    wb.replace("stem.2", nn.GELU())
    parts = ["stem", "layer1.0", "+reg", "pool", "+Flatten", "fc"]
    student = wb.assemble(parts, adapters=ADAPTATIONS, frozen=["stem", "layer1"])
    student.replace_head(3)
    names = {"model": build("net")[0]}
    exec(student.code(), names)
    assert state(names["wb"].model) == state(student.model)
    train(student.model, inputs)
    student.save(tmp_path, changed_only=changed_only)
    assert state(workbench.restore(tmp_path, build("net")[0])) == state(student.model)
    assert ("stem.0.weight" in workbench.open_checkpoint(tmp_path / "model.safetensors")) != changed_only


def test_a_registered_adapter_is_found_by_name(wb, inputs, monkeypatch):
    monkeypatch.setattr("workbench.surgery.new_layers.adapters.ADAPTERS", {})
    workbench.register_adapter("Halve")(lambda: nn.AvgPool2d(2))
    assert run(wb.assemble(["stem", "+Halve"]).model, inputs).shape == (2, 8, 4, 4)


@pytest.mark.parametrize(
    ("parts", "options", "message"),
    [
        (["stem", "layer3"], {}, r"Entry 2, 'layer3'.*Did you mean"),
        (["stem", "+Conv2"], {}, r"'\+Conv2'.*No adapter is named.*'Conv2d'"),
        (["stem", "+Conv2d"], {}, r"'\+Conv2d'.*Cannot build"),
        (["stem", "layer2.1"], {"frozen": "stem", "share": True}, r"'layer2.1' rejects the output of 'stem'.*2, 8, 8"),
        (["stem", 3], {}, "Entry 2 is 3"),
        ([], {}, "takes a list"),
        (["stem"], {"frozen": "fc"}, "No layer matches 'fc'"),
        ({"sequental": ["stem"]}, {}, "Did you mean 'sequential'"),
        ({"sequential": ["stem"], "frozen_modules": ["instance(BatchNorm)"]}, {}, "BatchNorm2d"),
        ({"sequential": ["stem"], "frozen_modules": ["stme"]}, {}, "'stme'.*'stem'"),
    ],
)
def test_a_wrong_entry_is_named_and_nothing_changes(parts, options, message, wb):
    before = state(wb.model)
    with pytest.raises(WorkbenchError, match=message):
        wb.assemble(parts, **options)
    assert state(wb.model) == before
