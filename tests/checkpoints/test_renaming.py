"""Renaming rules, and finding them from names and shapes."""

import random
import re

import pytest

from workbench import WorkbenchError
from workbench.checkpoints.renaming import find_renaming
from workbench.checkpoints.rule_summary import summarize
from workbench.checkpoints.rules import apply_rules


@pytest.mark.parametrize(
    ("rules", "name", "expected"),
    [
        ({"backbone.": ""}, "backbone.fc.weight", "fc.weight"),
        ({"": "encoder"}, "fc.weight", "encoder.fc.weight"),
        ({"gamma": "weight"}, "a.norm.gamma", "a.norm.weight"),
        ({"blocks.*.attn": "layers.*.self.attention"}, "blocks.11.attn.bias", "layers.11.self.attention.bias"),
        ({r"re:layer(\d)": r"stages.\1"}, "layer2.weight", "stages.2.weight"),
        ({"^model": "", "^fc": "head"}, "model.fc.weight", "head.weight"),
        ({"w$": "weight"}, "w.w", "w.weight"),
    ],
)
def test_rules(rules, name, expected):
    assert apply_rules(rules, [name], "f") == {name: expected}


def test_rules_take_whole_parts_and_can_swap():
    names = ["layer1.w", "layer10.w", "a.layer1.w"]
    assert list(apply_rules({"^layer1": "x"}, names, "f").values()) == ["x.w", "layer10.w", "a.layer1.w"]
    assert apply_rules({"a": "b", "b": "a"}, ["a.w", "b.w"], "f") == {"a.w": "b.w", "b.w": "a.w"}


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"encodr": "x"}, "renames no tensor.*Did you mean 'encoder'"),
        ({"encoder": "decoder"}, "both 'encoder.w' and 'decoder.w'"),
        ({"re:(": ""}, "not a valid regular expression"),
        ({"re:e": r"\3"}, "not a replacement"),
    ],
)
def test_bad_rules_are_refused(rules, message):
    with pytest.raises(WorkbenchError, match=message):
        apply_rules(rules, ["encoder.w", "decoder.w"], "f")


def layers(**shapes):
    return {
        f"{path}.{leaf}": shape if leaf == "weight" else shape[:1]
        for path, shape in shapes.items()
        for leaf in ("weight", "bias")
    }


def transformer(depth=12):
    block = {"norm1": (8,), "attn.q": (8, 8), "attn.k": (8, 8), "attn.v": (8, 8), "attn.out": (8, 8), "norm2": (8,)}
    block |= {"mlp.fc1": (32, 8), "mlp.fc2": (8, 32)}
    blocks = {f"blocks.{index}.{name}": shape for index in range(depth) for name, shape in block.items()}
    return {"token": (1, 1, 8)} | layers(stem=(8, 3, 4, 4), **blocks, norm=(8,), head=(10, 8))


def rewritten(name, substitutions):
    for pattern, replacement in substitutions:
        name = re.sub(pattern, replacement, name)
    return name


def renamed_transformer(substitutions):
    model = transformer()
    truth = {rewritten(name, substitutions): name for name in model}
    return truth, find_renaming({old: model[truth[old]] for old in sorted(truth)}, model)


@pytest.mark.parametrize(
    ("substitutions", "most_rules"),
    [
        ([("^", "backbone.")], 1),
        ([("^blocks", "encoder.layer")], 1),
        ([("attn", "mixer")], 1),
        ([(r"(norm\d?)\.weight", r"\1.gamma"), (r"(norm\d?)\.bias", r"\1.beta")], 2),
        ([("^", "m."), ("head", "fc")], 2),
    ],
)
def test_renamings_that_names_show_are_applied_and_said_in_few_rules(substitutions, most_rules):
    truth, found = renamed_transformer(substitutions)
    assert (found.pairs, found.proposals) == (truth, [])
    summary = summarize({old: found.pairs[old] for old in truth})
    assert apply_rules(summary, truth, "f") == truth
    assert len(summary) <= most_rules


@pytest.mark.parametrize(
    "substitutions",
    [
        [("mlp.fc1", "up.dense"), ("mlp.fc2", "down.dense")],
        [(r"\.q\.", ".query."), (r"\.k\.", ".key."), (r"\.v\.", ".value.")],
        [(r"norm(\d)", r"ln_\1")],
        [("token", "cls")],
        [("norm1", "ln_1")],
        [("head", "rotation_head")],
    ],
)
def test_what_has_a_rival_or_only_its_shape_is_proposed(substitutions):
    truth, found = renamed_transformer(substitutions)
    assert found.pairs == {old: new for old, new in truth.items() if old == new}
    assert found.proposals == [{old: new for old, new in truth.items() if old != new}]


def test_a_spare_block_is_not_taken_for_another_part_of_the_same_form():
    old = transformer(3)
    found = find_renaming(old, {name.replace("blocks.2", "extra"): shape for name, shape in old.items()})
    assert all(before == after for before, after in found.pairs.items())


def test_only_a_prefix_that_every_name_gains_or_loses_is_certain():
    truth, found = renamed_transformer([("^", "model.")])
    assert found.certain == truth
    assert find_renaming(layers(fc=(2, 3)), {"weight": (2, 3), "bias": (2,)}).certain["fc.bias"] == "bias"
    student, teacher = ({f"{who}.{name}": shape for name, shape in transformer().items()} for who in "st")
    assert not find_renaming(student, teacher).certain


def test_two_copies_of_the_model_are_proposed_not_chosen():
    model = transformer(2)
    found = find_renaming(
        {f"{who}.{name}": shape for who in ("student", "teacher") for name, shape in model.items()}, model
    )
    assert found.pairs == {}
    assert [summarize(proposal) for proposal in found.proposals] == [{"^student": ""}, {"^teacher": ""}]


def test_layers_of_equal_shape_and_unrelated_names_are_proposed_not_chosen():
    found = find_renaming(
        layers(left=(4, 4), right=(4, 4), c=(9, 4, 1)), layers(first=(4, 4), second=(4, 4), z=(9, 4, 1))
    )
    assert found.pairs == {}
    assert [summarize(each) for each in found.proposals] == [{"left": "first", "right": "second", "c": "z"}]


def test_the_head_of_another_task_is_not_taken_for_having_the_same_shape():
    body = layers(body=(8, 8))
    found = find_renaming(body | layers(next_sentence=(2, 8), words=(99, 8)), body | layers(classifier=(2, 8)))
    assert set(found.pairs) == set(body)
    assert found.proposals == [{"next_sentence.weight": "classifier.weight", "next_sentence.bias": "classifier.bias"}]


def test_shifted_indices_are_not_crossed():
    old, new = (layers(**{str(index): (4, 4) for index in indices}) for indices in ((0, 1, 2), (0, 2, 4)))
    assert "1.weight" not in find_renaming(old, new).pairs


def test_no_random_renaming_is_ever_applied_wrongly_and_rules_repeat_it():
    rng = random.Random(0)
    words = ["stem", "blocks", "attn", "mlp", "q", "k", "v", "out", "fc1", "fc2", "norm1", "norm2", "head", "norm"]
    found_in_all = 0
    for _ in range(60):
        model = transformer(rng.choice([1, 2, 11]))
        fresh = [f"z{letter}" + rng.choice(["", ".inner"]) for letter in rng.sample("abcdefgh", 4)]
        changes = [(rf"(?<![^.]){word}\.", f"{new}.") for word, new in zip(rng.sample(words, 4), fresh, strict=True)]
        truth = {
            rng_prefix + rewritten(name, changes): name for rng_prefix in [rng.choice(["", "net."])] for name in model
        }
        found = find_renaming({old: model[truth[old]] for old in sorted(truth)}, model)
        assert found.pairs.items() <= truth.items()
        assert apply_rules(summarize(truth), truth, "f") == truth
        found_in_all += truth in [found.pairs | proposal for proposal in ({}, *found.proposals)]
    assert found_in_all >= 25
