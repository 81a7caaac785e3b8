"""Edits that follow one another, or a cast, and what undo, recipes and `restore` then make of them."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.models import convnet, gpt2, images, mlp, rows, snapshot, tokens, train
from workbench import Workbench, restore


def step(model, inputs):
    train(model, inputs, torch.optim.SGD(model.parameters(), lr=0.1))


def conv_and_norm():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 2, 1)).eval()


def square():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))


def test_a_transaction_that_cuts_a_bias_which_it_made_is_undone():
    wb = Workbench(conv_and_norm(), images())
    before = snapshot(wb.model)
    wb.attach(torch.optim.Adam(wb.model.parameters()), ema=copy.deepcopy(wb.model))
    with wb.transaction():
        wb.fold_norms()
        wb.slim(amount=0.5)
    after = snapshot(wb.model)
    wb.undo()
    assert snapshot(wb.model) == before
    wb.redo()
    assert snapshot(wb.model) == after


def test_a_bias_that_comes_back_has_followed_a_cast():
    wb = Workbench(conv_and_norm(), images())
    wb.fold_norms()
    wb.undo()
    wb.model.double()
    wb.redo(force=True)
    assert {each.dtype for each in wb.model.parameters()} == {torch.float64}


@pytest.mark.parametrize("edit", [lambda wb: wb.replace("0.0", "identity"), lambda wb: wb.remove("0.0")])
def test_the_only_weights_of_a_block_come_back_cast(edit):
    wb = Workbench(nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.ReLU()), nn.Linear(4, 2)))
    edit(wb)
    wb.model.double()
    wb.undo()
    assert {each.dtype for each in wb.model.parameters()} == {torch.float64}


def test_an_undone_shared_copy_holds_no_mask_on_the_original():
    wb = Workbench(square())
    wb.prune(amount=0.5)
    wb.duplicate("0", share=True, dry_run=True)
    wb.duplicate("0", share=True)
    wb.undo()
    wb.undo()
    step(wb.model, torch.randn(3, 4))
    assert wb.model[0].weight.all()
    wb.redo(force=True)
    wb.redo()
    wb.remove("0")
    step(wb.model, torch.randn(3, 4))
    assert (wb.model[0].weight == 0).sum() == 8
    wb.release_masks()
    step(wb.model, torch.randn(3, 4))
    assert wb.model[0].weight.all()


def test_a_replacement_on_the_old_parameters_takes_over_their_mask_and_rows():
    def same_weight(old):
        new = nn.Linear(4, 4)
        new.weight = old.weight
        return new

    wb = Workbench(square())
    wb.prune("0", amount=0.5)
    wb.freeze_rows("0.weight", [1])
    assert not wb.replace("0", same_weight).notes
    twin = copy.deepcopy(wb.model)
    step(twin, torch.randn(3, 4))
    assert (twin[0].weight == 0).sum() == 8
    assert torch.equal(twin[0].weight[1], wb.model[0].weight[1])


def test_history_leaves_alone_a_removed_layer_that_another_model_shares():
    wb = Workbench(square())
    student = wb.assemble(["0"], share=True).model
    student(torch.randn(3, 4)).sum().backward()
    wb.remove("0")
    assert student[0].weight.grad is not None


@pytest.mark.parametrize(
    "edit",
    [
        lambda wb: wb.replace("activation", nn.Tanh()),
        lambda wb: wb.remove("norm2"),
        lambda wb: wb.remove("activation"),
    ],
)
def test_the_fused_path_of_an_encoder_layer_does_not_pass_over_an_edit(edit):
    model = nn.TransformerEncoderLayer(16, 4, 24, dropout=0, activation=nn.ReLU(), batch_first=True).eval()
    inputs = torch.randn(2, 5, 16)
    edit(Workbench(model, inputs))
    unfused = model(inputs)
    with torch.no_grad():
        torch.testing.assert_close(model(inputs), unfused)


def test_finalize_does_not_count_the_frozen_norms_that_it_has_turned_back():
    wb = Workbench(conv_and_norm())
    wb.replace("1", "frozen_batch_norm")
    assert "no longer needs this package" in str(wb.finalize())


def test_finalize_takes_off_the_hook_of_a_lora_that_was_replaced():
    wb = Workbench(square())
    wb.add_lora("0")
    wb.replace("0.lora", "identity")
    wb.finalize()
    assert b"workbench" not in pickle.dumps(wb.model)


def test_a_stem_with_lora_takes_other_channels():
    wb = Workbench(conv_and_norm(), images())
    wb.add_lora("0", rank=2)
    nn.init.normal_(wb.model[0].lora.B)
    gray = images()[:, :1]
    expected = wb.model(gray.expand(-1, 3, -1, -1))
    wb.set_input_channels(1)
    torch.testing.assert_close(wb.model(gray), expected)


@pytest.mark.parametrize("with_inputs", [True, False])
def test_lora_acts_on_factors_whose_product_is_read(with_inputs):
    model = nn.TransformerEncoderLayer(16, 4, 24, dropout=0, batch_first=True).eval()
    inputs = torch.randn(2, 5, 16)
    wb = Workbench(model, inputs if with_inputs else None)
    wb.factorize("self_attn.out_proj", rank=4)
    wb.add_lora("self_attn.out_proj")
    nn.init.normal_(model.self_attn.out_proj[1].lora.B)
    adapted = model(inputs)
    wb.merge_lora()
    torch.testing.assert_close(model(inputs), adapted)


def test_a_factorized_head_follows_the_embedding():
    wb = Workbench(gpt2(), tokens())
    wb.factorize("lm_head", rank=4)
    wb.resize_embedding(60)
    assert wb.model(tokens()).logits.shape[-1] == 60


def test_a_head_that_was_replaced_is_not_tied_again():
    wb = Workbench(gpt2())
    wb.replace("lm_head", "fresh_weights")
    assert not wb.model.config.tie_word_embeddings
    wb.undo()
    assert wb.model.config.tie_word_embeddings


def test_times_may_be_given_as_a_recipe_writes_it():
    wb = Workbench(square())
    wb.duplicate("0", times=2.0)
    assert len(wb.model) == 4


class Scaled(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, inputs):
        return inputs * self.factor


@pytest.mark.parametrize(
    "makers",
    [
        {"0": lambda old: Scaled(2), "1": lambda old: Scaled(3)},
        {"0": Scaled(2), "1": Scaled(3)},
        {"0": nn.LeakyReLU(0.2), "1": nn.LeakyReLU(0.7)},
    ],
)
def test_replacements_by_path_with_one_name_stay_apart_in_a_recipe(makers):
    wb, other, inputs = Workbench(square()), Workbench(square()), torch.linspace(-1, 1, 4)
    wb.replace(["0", "1"], makers)
    other.apply(wb.recipe)
    assert torch.equal(other.model(inputs), wb.model(inputs))
    assert other.model[1] is not wb.model[1]


def test_one_function_may_stand_for_all_of_its_name(tmp_path):
    wb = Workbench(square())
    wb.replace(["0", "1"], {"0": Scaled(2), "1": Scaled(2)})
    wb.save(tmp_path)
    assert restore(tmp_path, square(), callables={"Scaled": lambda old: Scaled(2)})(1) == 4


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.fc, self.act, self.out = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2)

    def forward(self, inputs):
        return self.out(self.act(functional.linear(inputs, self.fc.weight)) / self.act.in_features)


@pytest.mark.parametrize(
    "edit",
    [
        lambda wb: wb.add_lora("fc"),
        lambda wb: wb.factorize("fc", rank=1),
        lambda wb: wb.insert(nn.Tanh(), after="act"),
    ],
)
def test_generated_code_has_inputs_where_they_decided_the_result(edit):
    wb = Workbench(Reader(), torch.randn(3, 4))
    edit(wb)
    names = {"model": Reader()}
    exec(wb.code(), names)
    assert names["wb"].recipe.steps[0].result == wb.recipe.steps[0].result


def test_a_layer_may_be_named_like_an_option_of_a_recipe(tmp_path):
    def build():
        return nn.ModuleDict({"online": square(), "target": square()})

    wb = Workbench(build())
    wb.remove("target.1")
    wb.save(tmp_path)
    assert len(restore(tmp_path, build())["target"]) == 1


def test_restoring_changes_keeps_the_earlier_edits_for_the_next_save(tmp_path):
    def with_new_head():
        wb = Workbench(mlp())
        wb.replace_head(7, seed=0)
        return wb.model

    wb = Workbench(with_new_head())
    wb.add_lora()
    wb.save(tmp_path / "changes", changed_only=True)
    Workbench(restore(tmp_path / "changes", with_new_head())).save(tmp_path / "whole")
    assert torch.equal(restore(tmp_path / "whole", mlp())(rows()), wb.model(rows()))


def test_a_new_workbench_on_an_assembled_model_saves_the_assembly(tmp_path):
    student = Workbench(convnet(), images()).assemble(["stem", "blocks.0"]).model
    Workbench(student).save(tmp_path)
    assert torch.equal(restore(tmp_path, convnet()).eval()(images()), student.eval()(images()))


def test_edits_from_two_workbenches_are_both_saved_by_a_third(tmp_path):
    model = square()
    first, second = Workbench(model), Workbench(model)
    first.duplicate("0")
    first.duplicate("0")
    first.undo()
    second.replace_head(7)
    Workbench(model).save(tmp_path)
    assert torch.equal(restore(tmp_path, square())(torch.ones(4)), model(torch.ones(4)))
