"""An edit's dataclass, its function in `workbench.surgery` and its `Workbench` method take the same arguments."""

import dataclasses
import inspect

import pytest
import torch
from torch import nn

from workbench import Workbench, surgery
from workbench.surgery.edit import EDITS

# What a workbench holds, and a plain function therefore has to be given.
CONTEXT = {"model", "inputs", "batches", "loss", "metric"}
# These change the workbench's rate plan and not the model. `surgery.param_groups` does their job in one call.
NO_FUNCTION = {"set_rates", "scale_rates", "group", "ungroup"}
# These return a model and not a report, so a dry run would have nothing to show.
NO_DRY_RUN = {("assemble", "method"), ("assemble", "function"), ("resize_to", "function")}
# `load` takes its rarer fields as `**options`, and answers a misspelt one with the nearest name.
GATHERS_FIELDS = {"load"}

FORMS = [(kind, "method") for kind in EDITS] + [(kind, "function") for kind in EDITS if kind not in NO_FUNCTION]


def parameters(kind, form):
    found = inspect.signature(getattr(Workbench if form == "method" else surgery, kind)).parameters
    return {name: each for name, each in found.items() if name != "self"}


def own_parameters(kind, form):
    """Those that describe the edit itself, without annotations."""
    listed = parameters(kind, form).values()
    return [each.replace(annotation=each.empty) for each in listed if each.name not in {*CONTEXT, "dry_run"}]


@pytest.mark.parametrize("kind", EDITS)
def test_the_method_takes_the_fields_in_their_order_and_with_their_defaults(kind):
    taken = own_parameters(kind, "method")
    named = [(each.name, each.default) for each in taken if each.kind != each.VAR_KEYWORD]
    gathered = {each.name for each in taken if each.kind == each.VAR_KEYWORD}  # as in `replace(..., **options)`
    fields = [(name, each.default) for name, each in inspect.signature(EDITS[kind]).parameters.items()]
    if kind in GATHERS_FIELDS:
        assert gathered
        assert named == [field for field in fields if field[0] in dict(named)]
    else:
        assert gathered <= dict(fields).keys()
        assert named == [field for field in fields if field[0] not in gathered]


@pytest.mark.parametrize("kind", EDITS)
def test_the_function_takes_a_model_and_then_what_the_method_takes(kind):
    assert (kind in surgery.__all__) == (kind not in NO_FUNCTION)
    if kind not in NO_FUNCTION:
        assert next(iter(parameters(kind, "function"))) == "model"
        assert own_parameters(kind, "function") == own_parameters(kind, "method")


@pytest.mark.parametrize("kind", EDITS)
def test_generated_code_passes_by_position_only_what_the_method_takes_so(kind):
    fields = {field.name for field in dataclasses.fields(EDITS[kind])}
    passed = [name for name in EDITS[kind].positional if name in fields]
    taken = [each.name for each in own_parameters(kind, "method") if each.kind == each.POSITIONAL_OR_KEYWORD]
    assert passed == taken[: len(passed)]


@pytest.mark.parametrize(("kind", "form"), FORMS)
def test_dry_run_is_a_keyword_that_is_off_by_default(kind, form):
    dry_run = parameters(kind, form).get("dry_run")
    if (kind, form) in NO_DRY_RUN:
        assert dry_run is None
    else:
        assert (dry_run.kind, dry_run.default) == (dry_run.KEYWORD_ONLY, False)


class Made(Exception):
    pass


@pytest.mark.parametrize(("kind", "form"), FORMS)
def test_each_argument_reaches_the_field_of_its_name(kind, form, monkeypatch):
    signature, taken = inspect.signature(EDITS[kind]), parameters(kind, form)

    def stop(self, *args, **kwargs):
        raise Made(signature.bind(*args, **kwargs).arguments)

    monkeypatch.setattr(EDITS[kind], "__init__", stop)
    gathered = [name for name in signature.parameters if name in taken and taken[name].kind == taken[name].VAR_KEYWORD]
    given = {name: f"<{name}>" for name in signature.parameters if name not in gathered}
    extra = {"extra": "<extra>"} if gathered else {}
    model, inputs = nn.Linear(2, 2), torch.ones(1, 2)
    context = {"model": model, "inputs": inputs, "batches": [inputs]}
    call = getattr(Workbench(model) if form == "method" else surgery, kind)
    with pytest.raises(Made) as made:
        call(**{name: value for name, value in context.items() if name in taken}, **given, **extra)
    assert made.value.args[0] == given | dict.fromkeys(gathered, extra)


def test_the_plain_assemble_copies_the_parts():
    model, inputs = nn.Sequential(nn.Linear(2, 3), nn.ReLU(), nn.Linear(3, 1)), torch.ones(1, 2)
    for options in ({}, {"inputs": inputs}):
        front = surgery.assemble(model, ["0", "1"], frozen="0", **options)
        assert torch.equal(front(inputs), model[:2](inputs))
        assert [each.requires_grad for each in (*front.parameters(), *model[0].parameters())] == [0, 0, 1, 1]
