"""Inserting, duplicating and checkpointing."""

import copy

import pytest
import torch
from torch import nn

from tests.surgery.models import build, call, outputs, run, state
from workbench import Workbench, WorkbenchError, surgery


@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("net", "layer1.0"),
        ("net", "layer1"),
        ("net", "fc"),
        ("gpt2", "transformer.h.1"),
        ("encoder", "0.layers.0.norm1"),
    ],
)
def test_an_inserted_layer_does_what_a_hook_would(name, path, side):
    (model, inputs), (hooked, _) = build(name), build(name)
    if side == "before":
        hooked.get_submodule(path).register_forward_pre_hook(lambda _, args: (args[0].tanh(), *args[1:]))
    else:
        hooked.get_submodule(path).register_forward_hook(lambda _, args, output: output.tanh())
    report = Workbench(model, inputs).insert(nn.Tanh(), **{side: path})
    torch.testing.assert_close(run(model, inputs), run(hooked, inputs))
    assert isinstance(model.get_submodule(report.changed[0]), nn.Tanh)


def test_a_layer_after_attention_acts_on_the_first_of_its_outputs():
    (model, inputs), (hooked, _) = build("encoder"), build("encoder")
    hooked[0].layers[1].self_attn.register_forward_hook(lambda _, args, output: (output[0].tanh(), None))
    Workbench(model, inputs).insert(nn.Tanh(), after="0.layers.1.self_attn")
    torch.testing.assert_close(run(copy.deepcopy(model), inputs), run(hooked, inputs))


@pytest.mark.parametrize(
    ("layer", "path", "fails"), [("Tanh", "layer1.0.bn2", True), ("GELU", "layer1.0.bn2", False), ("Tanh", "fc", False)]
)
def test_the_report_warns_if_the_new_layer_breaks_the_backward_pass(layer, path, fails):
    wb = Workbench(*build("net"))
    if fails:
        with pytest.raises(WorkbenchError, match="breaks a backward pass"):
            wb.insert(layer, after=path)
    wb.freeze()
    assert ("Training will fail" in repr(wb.insert(layer, after=path))) == fails
    wb.unfreeze()
    assert any(finding.kind == "does_not_run" for finding in wb.check()) == fails


def test_inserting_in_a_sequential_keeps_the_keys_and_takes_dtype_and_mode():
    model = build("net")[0].double()
    keys = list(model.state_dict())
    surgery.insert(model, lambda block: nn.BatchNorm2d(block.bn2.num_features), after="layer?.0", name="extra")
    assert [key for key in model.state_dict() if ".extra." not in key] == keys
    assert (model.layer2.extra.running_var.dtype, model.layer2.extra.training) == (torch.float64, False)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda wb: wb.insert(nn.Conv2d(8, 3, 1), after="stem"), "does not fit.*layer1.0.conv1"),
        (lambda wb: wb.insert(nn.Tanh()), "before= or after="),
        (lambda wb: wb.insert("Tahn", after="fc"), "Did you mean 'Tanh'"),
        (lambda wb: wb.duplicate("layer2.0"), "does not fit"),
        (lambda wb: wb.duplicate("fc.weight"), "is a tensor"),
        (lambda wb: wb.checkpoint_activations(every=2), "needs an nn.Sequential.*'stem'"),
    ],
)
def test_what_does_not_fit_is_named_and_changes_nothing(edit, message):
    wb = Workbench(*build("net"))
    before = state(wb.model)
    with pytest.raises(WorkbenchError, match=message):
        edit(wb)
    assert state(wb.model) == before


@pytest.mark.parametrize("share", [False, True])
def test_a_duplicated_block_runs_twice(share):
    (model, inputs), (expected, _) = build("net"), build("net")
    expected.layer1.insert(1, expected.layer1[0])
    Workbench(model, inputs).duplicate("layer1.0", share=share)
    assert torch.equal(run(model, inputs), run(expected, inputs))
    assert (model.layer1[0].conv1.weight is model.layer1[1].conv1.weight) == share


@pytest.mark.parametrize(("name", "path"), [("gpt2", "transformer.h.0"), ("qwen3", "model.layers.0")])
def test_a_deeper_language_model_generates_alike_with_its_cache_and_reloads(name, path, tmp_path):
    model, inputs = build(name)
    Workbench(model, inputs).duplicate(path, times=2)
    assert model.config.num_hidden_layers == 4
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    torch.testing.assert_close(*(model.generate(**inputs, **options, use_cache=each).logits for each in (True, False)))
    model.save_pretrained(tmp_path)
    assert torch.equal(run(type(model).from_pretrained(tmp_path), inputs), run(model, inputs))


def step(model, inputs):
    """The gradients and buffers after a training step, and the bytes that were saved for it."""
    torch.manual_seed(0)
    saved = {}
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.setdefault(id(t), t), lambda tensor: tensor):
        loss = outputs(call(model.train(), inputs))[0].sin().sum()
    loss.backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}
    return gradients, model.state_dict(), sum(tensor.nbytes for tensor in saved.values())


def with_lora(name):
    model, inputs = build(name)
    surgery.add_lora(model, rank=2, dropout=0.2, inputs=inputs, seed=0)
    return model, inputs


def nested():
    runs = [nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Dropout(0.2)) for _ in range(3)]
    return nn.Sequential(*runs), (torch.randn(64, 8),)


def dense():
    from torchvision.models import DenseNet

    return DenseNet(4, (2, 2), 8, num_classes=3), (torch.randn(2, 3, 32, 32),)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: build("net"), {}),
        (lambda: build("net"), {"target": "layer2", "skip_last": True}),
        (lambda: build("gpt2"), {}),
        (lambda: with_lora("llama"), {"target": "model.layers"}),
        (lambda: with_lora("encoder"), {}),
        (dense, {}),
        (nested, {"every": 2}),
        (nested, {"every": 4, "flatten": True, "skip_last": True}),
    ],
)
def test_checkpointing_keeps_gradients_statistics_and_keys_and_saves_less(make, options):
    plain, inputs = make()
    model = copy.deepcopy(plain)
    Workbench(model, inputs).checkpoint_activations(**options)
    *ours, kept = step(model, inputs)
    *expected, kept_before = step(plain, inputs)
    torch.testing.assert_close(ours, expected)
    assert list(ours[1]) == list(expected[1])
    assert kept < 0.9 * kept_before


def test_runs_are_of_every_n_layers_and_the_last_is_not_run_again():
    model, inputs = nested()
    calls = []
    for path, layer in model.named_modules():
        if not isinstance(layer, nn.Sequential):
            layer.register_forward_pre_hook(lambda *_, path=path: calls.append(path))
    surgery.checkpoint_activations(model, every=4, flatten=True, skip_last=True)
    with torch.utils.checkpoint.set_checkpoint_early_stop(False):
        model(*inputs).sum().backward()
    assert calls[9:] == ["1.1", "1.2", "2.0", "2.1", "0.0", "0.1", "0.2", "1.0"]
    surgery.keep_activations(model)
    calls.clear()
    model(*inputs).sum().backward()
    assert len(calls) == 9
