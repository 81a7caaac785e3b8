"""A kind of constraint that the package has never heard of is carried through every edit and every file."""

import copy
import pickle

import pytest
import torch
from torch import nn

import workbench
from workbench.model.journal import Journal
from workbench.model.state.constraints import CONSTRAINTS
from workbench.model.state.parameter_constraints import ParameterConstraint
from workbench.model.structure.tree import Tree


class Grids(ParameterConstraint):
    """Each row of a matrix is a whole multiple of that row's step."""

    name, noun, when_stripped, restricts_values = "test_grids", "grid", "{owners} can leave the grid.", True

    def fits(self, value, owner):
        return len(value) == len(owner)

    def cut(self, value, kept):
        return value[kept[0]] if 0 in kept else value

    def grown(self, value, shape):
        return torch.cat([value, value.new_full((shape[0] - len(value), 1), 2**-10)])

    def encode(self, value):
        return value

    def decode(self, stored, owner):
        return stored.clone() if self.fits(stored, owner) else None

    def project(self, tensors, values):
        for tensor, steps in zip(tensors, values, strict=True):
            tensor.detach().div_(steps).round_().mul_(steps)


INPUTS = torch.arange(12).view(2, 6)
STEPS = 2.0 ** -(torch.arange(8.0)[:, None] % 4 + 3)


def build():
    return nn.Sequential(nn.Embedding(12, 4), nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))


@pytest.fixture
def grids():
    yield Grids()
    del CONSTRAINTS[Grids.name]


@pytest.fixture
def wb(grids):
    model = build()
    Journal(model).constrain(grids, model[1].weight, STEPS)
    return workbench.Workbench(model, INPUTS)


def stays_on_grid(model, weight, steps):
    optimizer = torch.optim.SGD(model.parameters(), 0.0137)
    model(INPUTS).square().sum().backward()
    optimizer.step()
    return bool(((weight / steps).frac() == 0).all())


@pytest.mark.parametrize("duplicate", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_it_holds_through_a_step_on_the_model_and_on_its_copies(wb, duplicate):
    model = duplicate(wb.model)
    assert stays_on_grid(model, model[1].weight, STEPS)


def test_it_is_cut_with_its_parameter_and_comes_back_with_undo(wb, grids):
    before = wb.model[1].weight.detach().clone()
    wb.slim("1", amount=0.5)
    kept = [int((before == row).all(1).nonzero()) for row in wb.model[1].weight]
    assert len(kept) == 4
    assert torch.equal(grids.by_name(Tree(wb.model))["1.weight"], STEPS[kept])
    wb.undo()
    assert stays_on_grid(wb.model, wb.model[1].weight, STEPS)


def test_it_grows_with_an_embedding(wb, grids):
    Journal(wb.model).constrain(grids, wb.model[0].weight, torch.full((12, 1), 0.25))
    wb.resize_embedding(14, target="0")
    assert grids.by_name(Tree(wb.model))["0.weight"].flatten().tolist() == [0.25] * 12 + [2**-10] * 2


def test_it_follows_a_parameter_into_a_new_layer(wb):
    new = nn.Linear(4, 8)
    new.weight = wb.model[1].weight
    wb.replace("1", new)
    assert stays_on_grid(wb.model, wb.model[1].weight, STEPS)


def test_fresh_weights_are_free(wb):
    wb.replace("1", "fresh_weights")
    assert not stays_on_grid(wb.model, wb.model[1].weight, STEPS)


@pytest.mark.parametrize("save", [workbench.save_checkpoint, workbench.save_distributed])
def test_a_training_run_brings_it_back(wb, save, tmp_path):
    save(tmp_path / "run", wb.model)
    workbench.resume(tmp_path / "run", model := build())
    assert stays_on_grid(model, model[1].weight, STEPS)


def test_a_saved_model_brings_it_back(wb, tmp_path):
    wb.save(tmp_path)
    model = workbench.restore(tmp_path, build())
    assert stays_on_grid(model, model[1].weight, STEPS)


def test_finalize_strips_it_and_undo_brings_it_back(wb):
    report = wb.finalize()
    assert (report.summary.split(".")[0], report.notes) == ("Removed 1 grid", ["'1.weight' can leave the grid."])
    free = copy.deepcopy(wb.model)
    assert not stays_on_grid(free, free[1].weight, STEPS)
    wb.undo()
    assert stays_on_grid(wb.model, wb.model[1].weight, STEPS)


def test_it_still_holds_after_its_cell_has_run_again(wb):
    Grids()
    assert stays_on_grid(wb.model, wb.model[1].weight, STEPS)


def test_it_cannot_take_the_name_of_one_of_the_package():
    before = dict(CONSTRAINTS)
    with pytest.raises(workbench.WorkbenchError, match="'masks' names a constraint of the package"):
        type("Masks", (Grids,), {"name": "masks", "__module__": __name__})()
    assert before == CONSTRAINTS


@pytest.mark.parametrize(
    ("write", "read"),
    [
        (lambda path, model: torch.save(model, path), lambda path, model: torch.load(path, weights_only=False)),
        (workbench.save_checkpoint, workbench.resume),
        (workbench.save_distributed, workbench.resume),
    ],
)
def test_a_process_that_does_not_know_it_refuses_the_file(wb, write, read, tmp_path, monkeypatch):
    write(tmp_path / "with", wb.model)
    write(tmp_path / "without", build())
    with monkeypatch.context() as patch:
        patch.delitem(CONSTRAINTS, Grids.name)
        read(tmp_path / "without", build())
        with pytest.raises(workbench.WorkbenchError, match="unknown constraint 'test_grids'"):
            read(tmp_path / "with", build())
