from pathlib import Path

import pytest
import torch
from torch import nn

from tests.models import convnet, images, mlp, rows, snapshot
from workbench import Recipe, Workbench, WorkbenchError

CLEAN = """version: 1
steps:
  - edit: set_rates
    request: {lr: 0.001, layer_decay: 0.5}
  - edit: prune
    request:
      target: '2'
      pattern: '2:4'
"""


def applied(tmp_path, content):
    (tmp_path / "recipe").write_bytes(content if isinstance(content, bytes) else content.encode())
    wb = Workbench(mlp())
    wb.apply(tmp_path / "recipe")
    return snapshot(wb.model), wb.recipe


@pytest.mark.parametrize(
    "typed",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "  # a comment\n"),
        CLEAN.replace("0.001", "1e-3"),
        CLEAN.replace("0.001", "'1e-3'"),
        CLEAN.replace("'", ""),
        f"```yaml\r\n{CLEAN}```\r\n",
        f"\ufeff```yaml\r\n{CLEAN}```\r\n".encode("utf-16-be"),
        f"---\n{CLEAN}\n\n...\n",
        '\ufeff{"version": 1, "steps": [{"edit": "set_rates", "request": {"lr": 1e-3, "layer_decay": 0.5}},\r\n'
        '\t{"edit": "prune", "request": {"target": "2", "pattern": "2:4"}}]}',
    ],
)
def test_a_recipe_as_people_type_it_reads_like_a_clean_one(tmp_path, typed):
    assert applied(tmp_path, typed) == applied(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("- a\n- b", "should be a mapping"),
        ("version: 1\nsteps: [", "line 2|line 3"),
        (CLEAN.replace("version: 1", "version: 2"), "Upgrade"),
        (CLEAN.replace("edit: prune", "edit: prun"), "step 2 .*Did you mean 'prune'"),
        (CLEAN.replace("pattern", "patern"), "Step 2 .*'patern'"),
        (CLEAN.replace("'2'", "layer4"), "Step 2 .*No layer matches 'layer4'"),
        (CLEAN.replace("'2'", "*.weight"), "in quotes"),
        (CLEAN.replace("'2'", "!!python/object/apply:os.getcwd []"), "plain data"),
        (CLEAN.replace("  ", "\t"), "no tabs"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 5\n", "Git LFS pointer"),
        (CLEAN.replace(" ", "\xa0"), "no-break spaces"),
        ("// my recipe\n" + CLEAN, "comment with #"),
        (CLEAN + "      pattern: '1:4'\n", "twice"),
        ("[" * 100_000, "nested more than 64"),
        ('{"a":' * 100_000, "nested more than 64"),
        (b"PK\x03\x04\xff\xfe\x80", "not UTF-8"),
    ],
    ids=lambda value: repr(value)[-24:],
)
def test_a_malformed_recipe_says_why_and_changes_nothing(tmp_path, content, message):
    (tmp_path / "recipe").write_bytes(content if isinstance(content, bytes) else content.encode())
    wb = Workbench(mlp())
    with pytest.raises(WorkbenchError, match=message):
        wb.apply(tmp_path / "recipe")
    assert snapshot(wb.model) == snapshot(mlp())
    assert not wb.can_undo


def test_paths_that_look_like_numbers_stay_text_and_results_stay_numbers(tmp_path):
    (tmp_path / "typed.yaml").write_text(
        "version: 1\nsteps:\n"
        "  - {edit: insert, request: {layer: ReLU, after: 1.10}, result: {after: 3, removed: {target: [0, 1]}}}\n"
        "  - {edit: load, request: {source: w.pth, rename: {fc: 0}, drop: [2], sha256: 01234567}}\n"
    )
    insert, load = Recipe.load(tmp_path / "typed.yaml")
    assert (insert.request["after"], insert.result) == ("1.10", {"after": 3, "removed": {"target": [0, 1]}})
    assert load.request == {"source": "w.pth", "rename": {"fc": "0"}, "drop": ["2"], "sha256": "01234567"}


def test_a_recipe_for_another_model_names_both():
    wb, other = Workbench(convnet()), Workbench(mlp())
    wb.prune(amount=0.5)
    wb.freeze("stem")
    with pytest.raises(WorkbenchError, match="for a ConvNet, and this is a Sequential"):
        other.apply(wb.recipe)
    assert snapshot(other.model) == snapshot(mlp())


def test_requests_carry_over_to_a_deeper_model():
    wb, deeper = Workbench(convnet()), Workbench(convnet(depth=5))
    wb.freeze("blocks.*.conv1")
    deeper.apply(wb.recipe)
    assert not deeper.model.blocks[4].conv1.weight.requires_grad


class Doubled(nn.Module):
    def forward(self, x):
        return 2 * x


def test_a_custom_class_is_named_and_must_be_given():
    wb, other = Workbench(mlp(), rows()), Workbench(mlp(), rows())
    wb.replace("1", Doubled)
    recipe = Recipe.from_dict(wb.recipe.to_dict())
    with pytest.raises(WorkbenchError, match="callables"):
        other.apply(recipe)
    other.apply(recipe, callables={"Doubled": Doubled})
    assert torch.equal(other.model(rows()), wb.model(rows()))


def test_odd_names_stay_text_in_code_and_recipes(tmp_path):
    name = "a\"'\n\\); raise SystemExit # <b>"

    def build():
        torch.manual_seed(0)
        return nn.ModuleDict({name: nn.Linear(4, 4), "1e3": nn.Linear(4, 4), "null": nn.Linear(4, 4)})

    wb, other, names = Workbench(build()), Workbench(build()), {"model": build()}
    for each in wb.model:
        wb.prune(each, amount=0.5)
        wb.group(each, name=each)
    exec(wb.code(), names)
    wb.recipe.save(tmp_path / "recipe.yaml")
    other.apply(tmp_path / "recipe.yaml")
    assert other.recipe == names["wb"].recipe == wb.recipe


def saved(path):
    wb = Workbench(mlp())
    wb.freeze("0"), wb.set_rates(0.125), wb.group("2", name="h\u00e9ad \U0001f600")
    wb.recipe.save(path)
    return wb.recipe


@pytest.mark.parametrize("name", ["r.yaml", "r.json"])
def test_a_saved_recipe_that_is_cut_at_any_byte_is_refused(tmp_path, name):
    recipe, whole = saved(tmp_path / name), (tmp_path / name).read_bytes()
    assert Recipe.load(tmp_path / name) == recipe
    for count in range(len(whole) - 1):
        (tmp_path / name).write_bytes(whole[:count])
        with pytest.raises(WorkbenchError, match="Cannot read the recipe"):
            Recipe.load(tmp_path / name)


def test_a_saved_recipe_can_be_edited_by_hand(tmp_path):
    saved(path := tmp_path / "r.yaml")
    head, _, *rest = path.read_text(encoding="utf-8").replace("0.125", "0.5").split("- edit: ")
    edited = "- edit: ".join([head, *rest]) + "- {edit: freeze, request: {target: 2}}  # mine\n"
    path.write_text(edited, encoding="utf-16", newline="\r\n")
    steps = Recipe.load(path).steps
    assert ([step.edit for step in steps], steps[0].request["lr"]) == (["set_rates", "group", "freeze"], 0.5)


@pytest.mark.parametrize("content", [CLEAN, "format: workbench-recipe\nmodel: Net\n" + CLEAN, "lr: 1", "PK\3\4"])
def test_saving_replaces_another_file_only_if_told_to(tmp_path, content):
    (path := tmp_path / "r.yaml").write_text(content)
    with pytest.raises(WorkbenchError, match="overwrite=True"):
        saved(path)
    assert path.read_text() == content
    Recipe().save(path, overwrite=True)
    assert saved(path) == Recipe.load(path)


def test_saving_replaces_a_released_recipe_but_not_that_of_a_saved_model(tmp_path):
    (tmp_path / "r.yaml").write_bytes((Path(__file__).parents[1] / "saving/data/saved-v1/recipe.yaml").read_bytes())
    assert saved(tmp_path / "r.yaml") == Recipe.load(tmp_path / "r.yaml")
    Workbench(mlp()).save(tmp_path / "model")
    with pytest.raises(WorkbenchError, match="stand-alone"):
        saved(tmp_path / "model" / "recipe.yaml")


def test_a_version_1_recipe_still_applies():
    wb = Workbench(convnet(), images())
    wb.apply(Path(__file__).parents[1] / "saving/data/saved-v1/recipe.yaml")
    assert (len(wb.model.blocks), wb.model.blocks[0].conv1.out_channels, wb.model.fc.out_features) == (2, 9, 3)
    assert (wb.model.blocks[1].conv1.weight == 0).float().mean() == 0.5
    assert wb.group_table().loc["head", "lr"] == 0.01
