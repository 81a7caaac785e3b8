"""The rules that every edit keeps, for each edit that rebuilds."""

import copy
import io

import pytest
import torch
from torch import nn

import workbench
from tests.accelerator import ACCELERATOR, IS_STAND_IN
from tests.surgery.models import build, call, outputs, run, state, train
from workbench import Workbench, training


def merged_lora(wb):
    wb.add_lora(rank=2)
    wb.merge_lora()
    wb.unfreeze()


EDITS = {
    "insert in a row": ("net", lambda wb: wb.insert(nn.Conv2d, after="layer1.0", **SAME_WIDTH)),
    "insert beside a name": ("net", lambda wb: wb.insert("ConvReg", before="layer1.0.conv2", **REGRESSOR)),
    "insert beside keywords": ("llama", lambda wb: wb.insert(nn.Tanh(), after="model.layers.0")),
    "insert in a fused layer": ("encoder", lambda wb: wb.insert(nn.Tanh(), after="0.layers.0.linear1")),
    "duplicate": ("net", lambda wb: wb.duplicate("layer1.0", times=2)),
    "duplicate with sharing": ("gpt2", lambda wb: wb.duplicate("transformer.h.0", share=True)),
    "factorize convs": ("net", lambda wb: wb.factorize("layer2", rank=3)),
    "factorize what is only read": ("encoder", lambda wb: wb.factorize("0.layers.0", rank=4)),
    "lora on convs": ("net", lambda wb: wb.add_lora("layer2", rank=2, also_train="fc")),
    "lora on attention": ("encoder", lambda wb: wb.add_lora(rank=2)),
    "lora on Conv1D": ("gpt2", lambda wb: wb.add_lora("*.c_attn", rank=2, dropout=0.1)),
    "merged lora": ("llama", merged_lora),
    "fold": ("net", lambda wb: wb.fold_norms()),
    "more tokens": ("bert", lambda wb: wb.resize_embedding(503)),
    "rows": ("net", lambda wb: wb.freeze_rows("fc", [0, 3])),
    "checkpoint blocks": ("gpt2", lambda wb: wb.checkpoint_activations()),
    "checkpoint runs": ("net", lambda wb: wb.checkpoint_activations("stem", every=2)),
}
SAME_WIDTH = {"in_channels": 8, "out_channels": 8, "kernel_size": 1}
REGRESSOR = {"num_input_channels": 8, "num_output_channels": 8}


@pytest.fixture(params=EDITS)
def case(request):
    name, edit = EDITS[request.param]
    model, inputs = build(name)
    return name, Workbench(model, inputs), inputs, edit


def test_undo_and_redo_are_exact(case):
    _, wb, _, edit = case
    before = state(wb.model)
    with wb.transaction():
        edit(wb)
    after = state(wb.model)
    wb.undo()
    assert state(wb.model) == before
    wb.redo()
    assert state(wb.model) == after


def test_the_code_and_the_recipe_repeat_the_edit(case, tmp_path):
    name, wb, inputs, edit = case
    edit(wb)
    wb.recipe.save(tmp_path / "recipe.yaml")
    other, names = Workbench(*build(name)), {"model": build(name)[0]}
    other.apply(tmp_path / "recipe.yaml")
    exec(wb.code(), names)
    for twin in (other.model, names["model"]):
        assert state(twin)["values"] == state(wb.model)["values"]
        assert torch.equal(run(twin, inputs), run(wb.model, inputs))


@pytest.mark.parametrize("changed_only", [False, True])
def test_a_trained_model_is_restored_and_trains_on_alike(case, changed_only, tmp_path):
    name, wb, inputs, edit = case
    edit(wb)
    train(wb.model, inputs)
    wb.save(tmp_path, changed_only=changed_only)
    restored = workbench.restore(tmp_path, build(name)[0])
    assert state(restored) == state(wb.model)
    for model in (restored, wb.model):
        torch.manual_seed(0)
        train(model, inputs, steps=1)
    assert state(restored) == state(wb.model)


def test_copies_are_independent_and_train_alike(case):
    _, wb, inputs, edit = case
    edit(wb)
    file = io.BytesIO()
    torch.save(wb.model, file)
    before, twins = (
        state(wb.model),
        [copy.deepcopy(wb.model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)],
    )
    for model in twins:
        torch.manual_seed(0)
        train(model, inputs)
    assert state(wb.model) == before
    torch.manual_seed(0)
    train(wb.model, inputs)
    assert [state(twin)["values"] for twin in twins] == [state(wb.model)["values"]] * 2


def test_an_attached_optimizer_and_ema_copy_follow(case):
    _, wb, inputs, edit = case
    optimizer = torch.optim.AdamW(wb.param_groups())
    train(wb.model, inputs, optimizer, steps=1)
    ema = copy.deepcopy(wb.model)
    wb.attach(optimizer, ema=ema)
    before = state(ema)["values"]
    with wb.transaction():
        edit(wb)
    assert state(ema)["values"] == state(wb.model)["values"]
    torch.testing.assert_close(run(ema, inputs), run(wb.model, inputs))
    wb.undo()
    assert state(ema)["values"] == before
    wb.redo()
    train(wb.model, inputs, optimizer, steps=1)
    stepped = [id(p) for group in optimizer.param_groups for p in group["params"]]
    assert sorted(stepped) == sorted(id(p) for p in wb.model.parameters() if p.requires_grad)
    assert [finding for finding in wb.check() if finding.kind != "stale_config"] == []  # no config has new layers


def test_after_finalizing_the_pickle_names_this_package_only_if_the_report_says_so(case, tmp_path):
    name, wb, inputs, edit = case
    edit(wb)
    train(wb.model, inputs)
    expected, report, file = run(wb.model, inputs), wb.finalize(), io.BytesIO()
    torch.testing.assert_close(run(wb.model, inputs), expected, atol=1e-4, rtol=1e-4)
    torch.save(wb.model, file)
    assert (b"workbench" in file.getvalue()) == ("still needs" in report.summary)
    wb.save(tmp_path)
    assert state(workbench.restore(tmp_path, build(name)[0])) == state(wb.model)


@pytest.mark.parametrize("label", [label for label, (name, _) in EDITS.items() if name in ("net", "encoder")])
def test_it_still_exports(label):
    model, inputs = build(EDITS[label][0])
    EDITS[label][1](Workbench(model, inputs))
    train(model, inputs, steps=1)
    torch.testing.assert_close(run(torch.export.export(model, inputs).module(), inputs), run(model, inputs))


@pytest.mark.accelerator
def test_on_a_gpu_it_trains_in_half_precision_and_only_what_changed_restores_on_the_cpu(case, tmp_path):
    name, wb, inputs, edit = case
    wb.model.to(ACCELERATOR)
    inputs = training.to_device(inputs, ACCELERATOR)
    edit(wb)
    assert {tensor.device.type for tensor in wb.model.state_dict().values()} == {ACCELERATOR}
    dtype = torch.bfloat16 if IS_STAND_IN else torch.float16  # PyTorch's GradScaler needs float64
    precision = training.MixedPrecision(wb.model, torch.optim.SGD(wb.param_groups()), dtype, flat=True)
    precision.backward(outputs(call(wb.model.train(), inputs))[0].sin().mean() / 1000)
    assert precision.step()
    precision.to_float32()
    wb.save(tmp_path, changed_only=True)
    restored = workbench.restore(tmp_path, build(name)[0])
    assert state(restored)["values"] == state(wb.model.cpu())["values"]
