"""Several attached optimizers each keep to their own parameters."""

import copy
import re

import pytest
import torch
import transformers
from torch import nn
from torch.optim import SGD, AdamW, Muon, lr_scheduler

from workbench import Workbench, WorkbenchError, resume, save_checkpoint, save_distributed
from workbench.training import GradualUnfreezing

HIDDEN = "kind:hidden_matrix"
TOKENS = torch.randint(3, 30, (4, 6), generator=torch.Generator().manual_seed(0))


def bench():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 3, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=30, max_position_embeddings=8, num_labels=3, **sizes)
    return Workbench(transformers.BertForSequenceClassification(config), TOKENS)


def is_hidden(name, parameter):
    return parameter.ndim == 2 and bool(re.search("encoder|pooler", name))


def by_target(wb):
    return [Muon(wb.param_groups(HIDDEN)), AdamW(wb.param_groups(exclude=HIDDEN))]


def by_hand(wb):
    named = list(wb.model.named_parameters())
    return [
        Muon([p for name, p in named if is_hidden(name, p) and p.requires_grad], lr=0.02),
        AdamW([p for name, p in named if not is_hidden(name, p) and p.requires_grad], lr=3e-4),
    ]


def held(optimizer, model):
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    return sorted(names[id(parameter)] for group in optimizer.param_groups for parameter in group["params"])


def trainable(model, condition):
    return sorted(name for name, p in model.named_parameters() if p.requires_grad and condition(name, p))


def step(model, optimizers, schedulers=()):
    model.zero_grad()
    model(TOKENS).logits.square().mean().backward()
    for each in (*optimizers, *schedulers):
        each.step()


EDITS = [
    lambda wb: wb.unfreeze(),
    lambda wb: wb.replace_head(5),
    lambda wb: wb.duplicate("bert.encoder.layer.0"),
    lambda wb: wb.set_rates(layer_decay=0.5),
    lambda wb: wb.remove("bert.encoder.layer.2"),
    lambda wb: wb.add_lora(["*.query", "*.word_embeddings", "classifier"], rank=2),
    lambda wb: wb.unfreeze(),
]


@pytest.mark.parametrize("build", [by_target, by_hand])
def test_muon_has_the_hidden_matrices_and_adamw_the_rest_through_edits_undo_and_redo(build):
    wb = bench()
    wb.freeze(["bert.embeddings", "bert.encoder.layer.0"])
    optimizers = build(wb)
    schedulers = [lr_scheduler.LambdaLR(each, lambda count: 0.9**count) for each in optimizers]
    wb.attach(optimizers, scheduler=schedulers[::-1])
    back, forth = [lambda wb: wb.undo(force=True)] * len(EDITS), [lambda wb: wb.redo(force=True)] * len(EDITS)
    for edit in EDITS + back + forth:
        edit(wb)
        assert held(optimizers[0], wb.model) == trainable(wb.model, is_hidden)
        assert held(optimizers[1], wb.model) == trainable(wb.model, lambda *named: not is_hidden(*named))
        step(wb.model, optimizers, schedulers)
    assert [each for each in wb.check() if each.kind in ("not_in_optimizer", "rates_flattened")] == []


def test_undo_gives_each_optimizer_its_state_back():
    wb = bench()
    wb.attach(optimizers := by_target(wb))
    step(wb.model, optimizers)
    before = copy.deepcopy([each.state_dict()["state"] for each in optimizers])
    wb.remove("bert.encoder.layer.1")
    wb.slim(amount=0.25)
    wb.undo(), wb.undo()
    torch.testing.assert_close([each.state_dict()["state"] for each in optimizers], before, rtol=0, atol=0)


@pytest.mark.parametrize("ours", [True, False])
def test_a_split_by_place_keeps_a_deeper_head_with_the_head(ours):
    wb = bench()
    parts = wb.model.bert.parameters(), wb.model.classifier.parameters()
    body, head = (wb.param_groups("bert"), wb.param_groups(exclude="bert")) if ours else parts
    wb.attach(optimizers := [SGD(body, lr=0.1), AdamW(head)])
    wb.replace("classifier", nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 3)))
    wb.duplicate("bert.encoder.layer.2")
    assert held(optimizers[0], wb.model) == trainable(wb.model, lambda name, _: name.startswith("bert"))
    assert held(optimizers[1], wb.model) == trainable(wb.model, lambda name, _: name.startswith("classifier"))


def test_one_optimizer_for_a_part_takes_nothing_else():
    wb = bench()
    wb.freeze("bert.embeddings")
    wb.attach(muon := Muon(wb.param_groups(HIDDEN)))
    wb.unfreeze()
    wb.replace_head(4)
    assert held(muon, wb.model) == trainable(wb.model, is_hidden)


def test_the_two_parts_have_the_rates_of_the_whole():
    wb = bench()
    wb.set_rates(0.1, layer_decay=0.5, weight_decay=0.3)

    def settings(groups):
        return sorted((id(p), group["lr"], group["weight_decay"]) for group in groups for p in group["params"])

    assert settings(wb.param_groups(HIDDEN) + wb.param_groups(exclude=HIDDEN)) == settings(wb.param_groups())


def test_bad_input_is_refused_and_what_was_attached_stays():
    wb = bench()
    muon, adamw = by_target(wb)
    wb.attach([muon, adamw])
    with pytest.raises(WorkbenchError, match=r"both step 'bert\.encoder.*Muon and SGD"):
        wb.attach([muon, SGD(wb.model.parameters())])
    with pytest.raises(WorkbenchError, match="both step"):
        wb.attach([muon, muon])
    with pytest.raises(WorkbenchError, match="is empty"):
        wb.attach([])
    with pytest.raises(WorkbenchError, match="belongs to another"):
        wb.attach([muon], scheduler=[lr_scheduler.StepLR(adamw, 1)])
    wb.attach(scheduler=lr_scheduler.StepLR(muon, 1))
    wb.freeze("classifier")
    with pytest.raises(WorkbenchError, match="all frozen"):
        wb.param_groups("classifier")
    with pytest.raises(WorkbenchError, match="no parameters"):
        wb.param_groups("dropout")
    assert held(adamw, wb.model) == trainable(wb.model, lambda *named: not is_hidden(*named))


@pytest.mark.parametrize("save", [save_checkpoint, save_distributed])
def test_a_run_with_two_optimizers_resumes_exactly_after_an_unfreezing(save, tmp_path):
    def started():
        wb = bench()
        wb.set_rates(0.01, layer_decay=0.5)
        wb.freeze(["bert.embeddings", "bert.encoder.layer.0"])
        optimizers = by_target(wb)
        run = {"optimizer": optimizers, "scheduler": [lr_scheduler.OneCycleLR(each, 0.01, 9) for each in optimizers]}
        wb.attach(**run)
        return wb, run

    wb, run = started()
    step(wb.model, *run.values())
    wb.unfreeze()
    step(wb.model, *run.values())
    save(tmp_path / "run", wb.model, **run)
    step(wb.model, *run.values())

    again, rerun = started()
    again.unfreeze()
    with pytest.raises(WorkbenchError, match="the saved run had 2, and this one has 1"):
        resume(tmp_path / "run", again.model, optimizer=rerun["optimizer"][0])
    with pytest.raises(WorkbenchError, match="does not fit"):
        resume(tmp_path / "run", again.model, optimizer=rerun["optimizer"][::-1])
    resume(tmp_path / "run", again.model, **rerun)
    step(again.model, *rerun.values())
    torch.testing.assert_close(again.model.state_dict(), wb.model.state_dict(), rtol=0, atol=0)


def test_optimizers_that_were_built_by_hand_keep_their_own_rates_under_a_rule():
    wb = bench()
    wb.attach(optimizers := by_hand(wb))
    wb.set_rates(layer_decay=0.5)
    wb.duplicate("bert.encoder.layer.2")
    muon, adamw = ([group["lr"] for group in each.param_groups if group["params"]] for each in optimizers)
    assert (max(muon), max(adamw)) == (0.02, 3e-4)
    assert min(muon) > 3e-4 > min(adamw)


def a_stack():
    return Workbench(nn.Sequential(*(nn.Linear(4, 4) for _ in range(4))), torch.ones(2, 4))


def test_muon_can_be_built_for_layers_that_a_schedule_will_unfreeze():
    wb = a_stack()
    unfreezing = GradualUnfreezing(wb)
    muon = torch.optim.Muon(wb.param_groups("kind:hidden_matrix"))
    wb.attach([muon, torch.optim.AdamW(wb.param_groups(exclude="kind:hidden_matrix"))])
    assert wb.watch().optimizers[0] is muon
    unfreezing.step()
    assert [id(p) for group in muon.param_groups for p in group["params"]] == [id(wb.model[2].weight)]
    assert wb.check() == []


def test_no_layer_moves_into_another_optimizers_group_and_no_overlap_is_watched():
    wb = a_stack()
    wb.set_rates(0.02, target="kind:hidden_matrix")
    muon = torch.optim.Muon(wb.param_groups("kind:hidden_matrix"))
    wb.attach([muon, torch.optim.AdamW(wb.param_groups(exclude="kind:hidden_matrix"))])
    with pytest.raises(WorkbenchError, match=r"group of Muon, but AdamW steps '0\.weight'"):
        wb.group("0", into="hidden_matrix.decay")
    with pytest.raises(WorkbenchError, match="would both step"):
        wb.watch([muon, torch.optim.SGD(wb.model.parameters())])
