"""Random sequences of every edit. A new kind of edit adds a line to EDITS."""

import functools
import random
import tempfile

import pytest
import torch
from torch import nn

import workbench
from tests.models import convnet, images, snapshot
from workbench import Workbench, WorkbenchError
from workbench.model.state.grids import GRIDS
from workbench.model.structure.tree import Tree


def some(wb, rng, kind="kind:leaf"):
    return rng.choice(wb.select(kind).roots if kind != "kind:leaf" else wb.select(kind).names[1:] or [""])


def a_block(wb, rng):
    return f"blocks.{rng.randrange(max(len(wb.model.blocks), 1))}"


def a_target(wb, rng):
    return rng.choice([None, "stem", "blocks.*.conv1", nn.Conv2d, "kind:head", a_block(wb, rng), some(wb, rng)])


@functools.cache
def other_weights():
    file = tempfile.NamedTemporaryFile()  # noqa: SIM115  (it lasts as long as the cache)
    torch.save(convnet(seed=2).state_dict(), file.name)
    return file


@functools.cache
def an_adapter():
    folder = tempfile.TemporaryDirectory()
    workbench.extract_lora(convnet(), convnet(seed=2), folder.name, rank=2)
    return folder


POINTWISE = {"in_channels": 8, "out_channels": 8, "kernel_size": 1}

# Each gives the name of a method, its arguments and its options. An edit that is refused must change nothing.
EDITS = [
    lambda wb, rng: ("freeze", [a_target(wb, rng)], {"statistics": rng.random() < 0.7}),
    lambda wb, rng: ("unfreeze", [a_target(wb, rng)], {}),
    lambda wb, rng: ("prune", [a_target(wb, rng), rng.random()], {"scope": rng.choice(["layer", "global"])}),
    lambda wb, rng: ("prune", [a_target(wb, rng), rng.random()], {"method": "random", "seed": rng.randrange(99)}),
    lambda wb, rng: ("prune", [a_target(wb, rng)], {"pattern": "2:4"}),
    lambda wb, rng: ("quantize", [a_target(wb, rng), rng.randint(2, 8)], {"group_size": rng.choice([None, 4])}),
    lambda wb, rng: ("quantize", [a_target(wb, rng)], {"activations": True, "method": "round"}),
    lambda wb, rng: ("release_grids", [a_target(wb, rng)], {}),
    lambda wb, rng: ("adopt_masks", [], {}),
    lambda wb, rng: ("release_masks", [a_target(wb, rng)], {}),
    lambda wb, rng: ("replace", [nn.ReLU, lambda old: nn.LeakyReLU(0.2)], {}),
    lambda wb, rng: ("replace", [a_block(wb, rng), rng.choice(["group_norm", "frozen_batch_norm", "activation"])], {}),
    lambda wb, rng: ("replace", [some(wb, rng, "kind:conv"), "fresh_weights"], {"seed": rng.randrange(99)}),
    lambda wb, rng: ("replace", [some(wb, rng), "identity"], {}),
    lambda wb, rng: ("replace_head", [rng.randint(2, 9)], {"seed": rng.randrange(99)}),
    lambda wb, rng: ("set_rates", [rng.random()], {"layer_decay": rng.choice([0.5, 1]), "weight_decay": 0.1}),
    lambda wb, rng: ("group", [a_target(wb, rng)], {"name": rng.choice("ab"), "lr": rng.random()}),
    lambda wb, rng: ("set_rates", [rng.random()], {"target": a_target(wb, rng), "layer_decay": 0.5, "eps": 1e-6}),
    lambda wb, rng: ("group", [a_target(wb, rng)], {"into": rng.choice(list(wb.group_table().index) or "a")}),
    lambda wb, rng: ("scale_rates", [rng.choice([1e-4, 0.3])], {}),
    lambda wb, rng: ("ungroup", [rng.choice("ab")], {}),
    lambda wb, rng: ("finalize", [], {}),
    lambda wb, rng: ("load", [other_weights().name], {"drop": rng.choice([None, "stem", "*.bias"])}),
    lambda wb, rng: ("load", [other_weights().name], {"target": a_target(wb, rng)}),
    lambda wb, rng: (
        "merge",
        [[wb.model, other_weights().name]],
        {"method": rng.choice(["linear", "slerp"]), "weights": [[1, 0.5], rng.random()], "target": a_target(wb, rng)},
    ),
    lambda wb, rng: (
        "merge",
        [[other_weights().name]],
        {"method": rng.choice(["ties", "dare"]), "base": wb.model, "target": a_target(wb, rng), "scale": 0.5},
    ),
    lambda wb, rng: ("set_input_channels", [rng.randint(1, 4)], {}),
    lambda wb, rng: ("slim", [a_target(wb, rng), rng.choice([0.25, 0.5])], {"inexact": rng.random() < 0.5}),
    lambda wb, rng: ("remove", [a_block(wb, rng)], {}),
    lambda wb, rng: ("insert", [nn.Tanh()], {rng.choice(["before", "after"]): some(wb, rng), "seed": 0}),
    lambda wb, rng: ("insert", ["Conv2d"], {"after": a_block(wb, rng), "seed": rng.randrange(99), **POINTWISE}),
    lambda wb, rng: ("duplicate", [a_block(wb, rng)], {"share": rng.random() < 0.3}),
    lambda wb, rng: ("factorize", [a_target(wb, rng)], {"rank": rng.randint(1, 4)}),
    lambda wb, rng: ("add_lora", [a_target(wb, rng)], {"rank": 2, "seed": rng.randrange(99)}),
    lambda wb, rng: ("load_adapter", [an_adapter().name], {"freeze": rng.random() < 0.5}),
    lambda wb, rng: ("merge_lora", [a_target(wb, rng)], {}),
    lambda wb, rng: ("fold_norms", [a_target(wb, rng)], {}),
    lambda wb, rng: (rng.choice(["freeze_rows", "unfreeze_rows"]), [some(wb, rng, "kind:conv"), [0, -1]], {}),
    lambda wb, rng: (rng.choice(["checkpoint_activations", "keep_activations"]), [a_target(wb, rng)], {}),
    lambda wb, rng: (
        "prune",
        [a_target(wb, rng), rng.random()],
        {"method": rng.choice(["wanda", "sparsegpt", "best"])},
    ),
    lambda wb, rng: ("reestimate_norms", [a_target(wb, rng)], {}),
    lambda wb, rng: ("shrink", [], {"keep_params": rng.choice([0.6, 0.8]), "points": 0}),
    lambda wb, rng: ("distill", [], {"steps": 3, "lr": 1e-6, "hidden": rng.choice([0, 1]), "seed": rng.randrange(9)}),
]


def some_tokens(wb, rng):
    size = len(wb.model[0].weight)
    return rng.sample(range(size), size * 2 // 3)


# For a model that reads token ids.
TOKEN_EDITS = [
    *[lambda wb, rng: ("trim_vocabulary", [some_tokens(wb, rng)], {})] * 3,
    lambda wb, rng: ("resize_embedding", [len(wb.model[0].weight) + 3], {"seed": 0, "train_new": rng.random() < 0.5}),
    lambda wb, rng: ("freeze_rows", ["0", some_tokens(wb, rng)], {}),
    lambda wb, rng: ("prune", [rng.choice("13"), rng.random()], {"method": rng.choice(["magnitude", "wanda"])}),
    lambda wb, rng: ("add_lora", [rng.choice("013")], {"rank": 2, "seed": 0}),
    lambda wb, rng: ("quantize", [rng.choice("013"), 4], {}),
    lambda wb, rng: ("merge_lora", [], {}),
    lambda wb, rng: ("slim", ["1", 0.25], {}),
]


def language_model(seed=0, tied=False):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(90, 8, padding_idx=50), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 90))
    if tied:
        model[3].weight = model[0].weight
    return model


def state(wb):
    return snapshot(wb.model), wb.group_table().astype(str).to_dict()


def edit_at_random(wb, rng, count, edits=EDITS):
    """The state after each step that was taken."""
    states = [state(wb)]
    while len(states) <= count:
        try:
            name, arguments, options = rng.choice(edits)(wb, rng)
            getattr(wb, name)(*arguments, **options, dry_run=True)
        except WorkbenchError:
            continue
        finally:
            assert state(wb) == states[-1]
        getattr(wb, name)(*arguments, **options)
        states.append(state(wb))
        assert all(grid.holds(wb.model.get_parameter(name)) for name, grid in GRIDS.by_name(Tree(wb.model)).items())
    return states


@pytest.mark.parametrize("seed", range(20))
def test_undo_redo_recipe_code_and_restore_agree(seed, tmp_path):
    def fresh():
        return convnet().train(seed % 2 == 0)

    wb = Workbench(fresh(), images(), history_budget=0 if seed % 3 == 0 else 1 << 30)
    batches = [images(), images().flip(2)]
    wb.calibrate(batches) if seed % 5 < 2 else None
    # distill takes the decay that an attached optimizer lends, and a recipe does not record that.
    optimizer = torch.optim.AdamW(wb.model.parameters(), weight_decay=0)
    wb.attach(optimizer) if seed % 4 == 0 else None
    states = edit_at_random(wb, random.Random(seed), 9)
    if seed % 4 == 0:
        stepped = [id(parameter) for group in optimizer.param_groups for parameter in group["params"]]
        assert all(stepped.count(id(p)) == 1 for p in wb.model.parameters() if p.requires_grad)

    path = tmp_path / ("recipe.json" if seed % 2 else "recipe.yaml")
    wb.recipe.save(path)
    other = Workbench(fresh(), images())
    other.calibrate(batches)
    other.apply(path)
    assert snapshot(other.model) == states[-1][0]

    names = {"model": fresh(), "batches": batches}
    exec(wb.code(), names)
    assert snapshot(names["model"]) == states[-1][0]
    if seed % 4:  # an attached optimizer lends its own settings
        assert state(other) == state(names["wb"]) == states[-1]

    wb.save(tmp_path / "saved")
    assert snapshot(workbench.restore(tmp_path / "saved", convnet(seed=1).train(seed % 2 == 0))) == states[-1][0]

    for earlier in states[-2::-1]:
        wb.undo()
        assert state(wb) == earlier
    for later in states[1:]:
        wb.redo()
        assert state(wb) == later


@pytest.mark.parametrize("seed", range(4))
def test_they_also_agree_when_token_ids_change(seed, tmp_path):
    fresh, batches = functools.partial(language_model, tied=seed % 2), [torch.arange(40, 80).view(4, 10)]
    wb, other = Workbench(fresh(), batches[0]), Workbench(fresh(), batches[0])
    for each in (wb, other):
        each.calibrate(batches)
    states = edit_at_random(wb, random.Random(seed), 7, TOKEN_EDITS)
    assert "trim_vocabulary" in [step.edit for step in wb.recipe]
    wb.save(tmp_path)
    other.apply(tmp_path / "recipe.yaml")
    exec(wb.code(), names := {"model": fresh(), "batches": batches})
    for model in (other.model, names["model"], workbench.restore(tmp_path, fresh(seed=1))):
        assert snapshot(model) == states[-1][0]
    for earlier in states[-2::-1]:
        wb.undo()
        assert state(wb) == earlier
    assert wb.drift() == 0
    for later in states[1:]:
        wb.redo()
        assert state(wb) == later
