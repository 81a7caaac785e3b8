"""An edit that the package has never heard of is applied, undone, repeated, saved and streamed."""

import dataclasses

import pytest
import torch
from torch import nn

import workbench
from workbench.surgery import Edit, Report
from workbench.surgery.edit import EDITS
from workbench.tensors.deferred import Given


@pytest.fixture
def fill():
    @dataclasses.dataclass(frozen=True, eq=False)
    class Fill(Edit):
        kind = "fill"
        target: str
        value: float = 0.0

        def apply(self, context, journal):
            parameters = context.select(self.target).parameters
            for parameter in parameters.values():
                journal.write(parameter, torch.full_like(parameter, self.value))
            return Report("Filled.", list(parameters), result={"filled": list(parameters)})

        @classmethod
        def stream(cls, request, result, stream):
            stream.derive(result["filled"], lambda old: Given(torch.full(old.shape, request["value"])))

    yield Fill
    del EDITS["fill"]


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 2))


def test_apply_takes_an_edit_with_undo_code_and_streaming(fill, tmp_path):
    wb = workbench.Workbench(build())
    assert wb.apply(fill("0.bias", 2.0), dry_run=True).dry_run
    assert not wb.can_undo
    wb.apply(fill("0.bias", 2.0))
    exec(wb.code(), names := {"model": build(), "Fill": fill})
    workbench.apply_to_checkpoint(wb.recipe, build(), tmp_path)
    for model in (wb.model, names["model"], workbench.restore(tmp_path, build())):
        assert model[0].bias.tolist() == [2, 2]
    wb.undo()
    assert torch.equal(wb.model[0].bias, build()[0].bias)


def test_an_edit_that_does_not_declare_streaming_is_refused(fill, tmp_path):
    del fill.stream
    wb = workbench.Workbench(build())
    wb.apply(fill("0.bias"))
    with pytest.raises(workbench.WorkbenchError, match=r"\(fill\): It cannot be streamed"):
        workbench.apply_to_checkpoint(wb.recipe, build(), tmp_path)


def test_a_subclass_needs_its_own_kind_or_its_recipe_would_run_the_parent(fill):
    child = dataclasses.dataclass(frozen=True, eq=False)(type("Child", (fill,), {}))
    with pytest.raises(workbench.WorkbenchError, match="Child has no name for recipes"):
        workbench.Workbench(build()).apply(child("0.bias"))


def test_an_edit_that_is_no_dataclass_is_refused(fill):
    class Plain(fill):
        kind = "fill"
        scale: float = 2.0

    with pytest.raises(workbench.WorkbenchError, match="Plain is not a dataclass"):
        workbench.Workbench(build()).apply(Plain("0.bias"))


def test_an_edit_cannot_take_the_kind_of_one_of_the_package():
    before = dict(EDITS)
    with pytest.raises(workbench.WorkbenchError, match="'prune' names an edit of the package"):

        class Mine(Edit):
            kind = "prune"

    assert before == EDITS


def test_an_edit_that_returns_no_report_is_rolled_back(fill):
    fill.apply = lambda self, context, journal: journal.write(context.model[0].bias, torch.ones(2))
    wb = workbench.Workbench(build())
    with pytest.raises(workbench.WorkbenchError, match="must return a Report"):
        wb.apply(fill("0.bias"))
    assert torch.equal(wb.model[0].bias, build()[0].bias)


def test_an_edit_of_values_is_restored_by_a_process_that_lacks_its_class(fill, tmp_path, monkeypatch):
    wb = workbench.Workbench(build())
    wb.apply(fill("0.bias", 2.0))
    wb.save(tmp_path / "saved")
    workbench.apply_to_checkpoint(wb.recipe, build(), tmp_path / "streamed")
    with monkeypatch.context() as patch:
        patch.delitem(EDITS, "fill")
        for name in ("saved", "streamed"):
            assert workbench.restore(tmp_path / name, build())[0].bias.tolist() == [2, 2]
        with pytest.raises(workbench.WorkbenchError, match=r"unknown edit 'fill'.*define its class first"):
            workbench.Workbench(build()).apply(tmp_path / "saved")
        workbench.Workbench(build()).save(tmp_path / "saved")


def test_an_edit_may_add_a_layer_and_restore_needs_its_replay(fill, tmp_path, monkeypatch):
    def apply(self, context, journal):
        journal.set_child(context.model, "1", nn.Linear(2, 5))
        return Report("Added.")

    fill.apply, fill.changes_structure = apply, True
    fill.replay = classmethod(lambda cls, request, result, context, journal, callables: apply(None, context, journal))
    wb = workbench.Workbench(build(), inputs := torch.ones(1, 2))
    wb.apply(fill(""))
    wb.undo()
    assert len(wb.model) == 1
    wb.redo()
    wb.save(tmp_path)
    assert torch.equal(workbench.restore(tmp_path, build())(inputs), wb.model(inputs))
    with monkeypatch.context() as patch:
        patch.delitem(EDITS, "fill")
        with pytest.raises(workbench.WorkbenchError, match="unknown edit 'fill'"):
            workbench.restore(tmp_path, build())
