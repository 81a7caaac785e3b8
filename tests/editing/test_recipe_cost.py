"""A recipe with a step for each block walks the model no more often than one with a few steps."""

import copy

import torch
from torch import nn

from workbench import Workbench
from workbench.model.structure.tree import Tree


def blocks(depth):
    return nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)) for _ in range(depth)))


def pruning(block):
    return {"edit": "prune", "request": {"target": str(block), "amount": 0.5}}


def test_the_number_of_walks_does_not_grow_with_the_steps(monkeypatch):
    walks, walk, counts = [], Tree.__init__, []
    monkeypatch.setattr(Tree, "__init__", lambda self, model: walks.append(model) or walk(self, model))
    for depth in (2, 12):
        wb = Workbench(blocks(depth))
        walks.clear()
        wb.apply({"version": 1, "steps": [pruning(block) for block in range(depth)]})
        counts.append(len(walks))
    assert counts[0] == counts[1]


def test_a_step_after_a_change_of_structure_sees_the_new_one():
    wb = Workbench(blocks(12))
    by_hand = Workbench(copy.deepcopy(wb.model))
    wb.apply({"version": 1, "steps": [pruning(0), {"edit": "remove", "request": {"target": "1"}}, pruning(1)]})
    by_hand.prune("0", 0.5), by_hand.remove("1"), by_hand.prune("1", 0.5)
    torch.testing.assert_close(wb.model.state_dict(), by_hand.model.state_dict(), rtol=0, atol=0)
    assert wb.recipe.steps[-1].result == by_hand.recipe.steps[-1].result
