"""One edit on one model: it is refused and nothing changes, or the model still does all that users do next."""

import copy
import functools
import re
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import workbench
from tests import zoo
from tests.models import snapshot
from tests.table.columns import size
from workbench import Workbench, WorkbenchError, surgery
from workbench.model.state.constraints import CONSTRAINTS

WORKS, OWN_FORMAT, REFUSED, NO_CHANGE = "works", "needs wb.save", "refused", "changes nothing"


class Outcome(NamedTuple):
    status: str
    reason: str = ""


@torch.no_grad()
def _outputs(model, inputs):
    output = zoo.call(model.eval(), copy.deepcopy(inputs))
    return zoo.outputs(output)


def _close(first, second):
    shapes = [[each.shape for each in tensors] for tensors in (first, second)]
    assert shapes[0], "The model gives no output."
    pairs = zip(first, second, strict=True)
    return shapes[0] == shapes[1] and all((a - b).norm() <= 1e-4 * b.norm() for a, b in pairs)


def _state(wb):
    model = wb.model
    configs = [getattr(each, name, None) for each in model.modules() for name in ("config", "generation_config")]
    settings = [repr(each) for each in {id(each): each for each in configs}.values()]
    held = [
        (name, list(kind.on(each))) for each in model.modules() for name, kind in CONSTRAINTS.items() if kind.on(each)
    ]
    rates = [{**group, "params": len(group["params"])} for group in wb.param_groups()] if _trains(model) else []
    return snapshot(model), settings, held, rates, [sorted(vars(each)) for each in model.modules()]


def _trains(model):
    return any(parameter.requires_grad for parameter in model.parameters())


class Before:
    """What a column may compare the edited model with."""

    def __init__(self, model, inputs):
        self.inputs, self.size, self.outputs = inputs, size(model), _outputs(model, inputs)
        self.tensor_count = len(model.state_dict())

    def output_moved(self, model):
        return not _close(_outputs(model, self.inputs), self.outputs)


def run_cell(row, column):
    with warnings.catch_warnings(action="ignore"), tempfile.TemporaryDirectory() as folder:
        return _run(row, column, Path(folder))


def _run(row, column, folder):
    wb = Workbench(row.model(), row.inputs())
    try:
        column.prepare(wb, row)
    except WorkbenchError as error:
        return Outcome(REFUSED, str(error))
    before, state, steps = Before(wb.model, row.inputs()), _state(wb), len(wb.recipe.steps)
    try:
        report = column.edit(wb, row)
    except WorkbenchError as error:
        assert _state(wb) == state, "A refused edit changed the model."
        return Outcome(REFUSED, str(error))
    if isinstance(report, Workbench):
        assert _state(wb) == state, "Making a new model changed the old."
        return _check_new_model(report, row, column, before, folder)
    if (edited := _state(wb)) == state:
        assert not report.changed, f"Nothing changed, but the report says: {report}"
        return Outcome(NO_CHANGE, report.summary)
    assert [step.edit for step in wb.recipe.steps[steps:]] == [column.kind]
    wb.undo()
    assert _state(wb) == state, "Undo is not exact."
    wb.redo()
    assert _state(wb) == edited, "Redo is not exact."
    assert column.shows(wb.model, before), f"The edit did not do its work: {report}"
    assert not (column.keeps_output and before.output_moved(wb.model)), "The output moved."

    if column.hands_off:
        return _hand_off(wb, row, folder)

    unused = _unused_layers(row)
    if column.kind == "set_input_channels":
        row = _with_one_more_channel(row)
    if column.kind == "trim_vocabulary":
        row = _with_new_ids(row, report)
    _train(wb, row.loss, unused)
    _generate(wb.model, row.inputs())
    _restore(wb, row, row.inputs(), folder / "ours")
    return _reload(wb.model, row, report, folder / "theirs")


def _hand_off(wb, row, folder):
    state = _state(wb)
    try:
        wb.save_pretrained(folder)
    except WorkbenchError as error:
        assert not list(folder.iterdir()), "A refused hand-off left files."
        return Outcome(REFUSED, re.sub(r"^\w+ is not a model", "It is not a model", str(error)))
    finally:
        assert _state(wb) == state, "The hand-off changed the model."
    base = wb.model.get_base_model() if hasattr(wb.model, "peft_config") else wb.model
    loaded, inputs = type(base).from_pretrained(folder), row.inputs(5)
    assert _close(_outputs(loaded, inputs), _outputs(wb.model, inputs)), "Its library gives back another model."
    _generate(loaded, inputs)
    return Outcome(WORKS)


def _with_one_more_channel(row):
    def widened(value):
        if isinstance(value, list):
            return list(widened(torch.stack(value)))
        return torch.cat([value, value[:, :1]], 1) if value.is_floating_point() else value

    def draw():
        inputs = row.draw()
        if not isinstance(inputs, dict):
            return tuple(map(widened, inputs))
        main = max(inputs, key=lambda name: inputs[name].ndim)
        return inputs | {main: widened(inputs[main])}

    return type(row)(row.make, draw, row.labels)


def _with_new_ids(row, report):
    def draw():
        return {name: report.renumber(each) if "input_ids" in name else each for name, each in row.draw().items()}

    return type(row)(row.make, draw, row.labels)


def _check_new_model(wb, row, column, before, folder):
    assert column.shows(wb.model, before)
    inputs = (wb._editor.context.example.inputs,)
    _train(wb, lambda model: (model(*inputs) - 1).square().mean())
    _restore(wb, row, inputs, folder / "ours")
    return Outcome(WORKS)


def _without_gradient(model):
    """Names without their digits, since blocks are renumbered."""
    return {
        re.sub(r"\d", "", name) for name, each in model.named_parameters() if each.requires_grad and each.grad is None
    }


@functools.cache
def _unused_layers(row):
    model = row.model().train().requires_grad_()
    row.loss(model).backward()
    return tuple(name.removesuffix(".weight") for name in _without_gradient(model))


def _train(wb, loss_of, unused=()):
    if not _trains(wb.model):  # as after a merge of LoRA
        wb.unfreeze()
    model = wb.model.train()
    start = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    optimizer = torch.optim.Adam(wb.param_groups())
    for group in optimizer.param_groups:
        group["lr"] = 0.01  # enough that a reload which loses the step gives another output
    loss = loss_of(model)
    loss.backward()
    optimizer.step()
    parameters = dict(model.named_parameters())
    moved = [name for name, each in parameters.items() if not torch.equal(each, start[name])]
    assert loss.isfinite()
    assert moved, "Nothing trained."
    assert not (idle := [name for name in _without_gradient(model) if not name.startswith(unused)]), (
        f"No gradient: {idle}"
    )
    assert all(parameters[name].requires_grad and parameters[name].isfinite().all() for name in moved)
    assert not any(parameters[name][~kept].any() for name, kept in surgery.get_masks(model).items())
    model.eval()


def _generate(model, inputs):
    if not (hasattr(model, "can_generate") and model.can_generate()):
        return
    prompt = {name: value for name, value in inputs.items() if name != "decoder_input_ids"}
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    options["suppress_tokens"] = [getattr(model.config, "image_token_id", 63)]
    cached, plain = (model.generate(**prompt, **options, use_cache=each).logits for each in (True, False))
    assert len(plain) == 3
    assert _close(cached, plain), "The KV cache changes what is generated."


def _restore(wb, row, inputs, folder):
    wb.save(folder)
    callables = {name: each for step in wb.recipe for name, each in step._callables.items()}  # a donor's block
    restored = workbench.restore(folder, row.model(1), callables=callables)
    assert _close(_outputs(restored, inputs), _outputs(wb.model, inputs)), "restore gives another model."
    ours, theirs = snapshot(wb.model), snapshot(restored)
    assert all(ours[part] == theirs[part] for part in ("keys", "tensors", "ties", "masks")), "restore is not exact."


def _reload(model, row, report, folder):
    """Through the model's own library, or else as PyTorch saves any model."""
    inputs = row.inputs()
    expected = _outputs(model, inputs)
    if not hasattr(model, "save_pretrained"):
        if any(map(torch.nn.utils.parametrize.is_parametrized, model.modules())):
            loaded = copy.deepcopy(model)  # PyTorch pickles no parametrization
        else:
            torch.save(model, folder)
            loaded = torch.load(folder, weights_only=False)
    elif any(re.search(r"wb\.save\(\)", note) for note in report.notes):
        with pytest.raises((OSError, ValueError, WorkbenchError)):
            _through_library(model, row, folder)
        return Outcome(OWN_FORMAT)
    else:
        loaded = _through_library(model, row, folder)
    assert _close(_outputs(loaded, inputs), expected), f"Its library gives back another model, after: {report}"
    return Outcome(WORKS)


def _through_library(model, row, folder):
    model.save_pretrained(folder)
    if not hasattr(model, "peft_config"):
        return type(model).from_pretrained(folder)
    # peft saves the adapters alone, and their base is saved by transformers.
    base = copy.deepcopy(model).unload()
    base.save_pretrained(folder / "base")
    return type(model).from_pretrained(type(base).from_pretrained(folder / "base"), folder)
