"""Resizing embeddings, and freezing rows."""

import pytest
import torch
from torch import nn

import workbench
from tests.surgery.models import build, run, state, train
from workbench import Workbench, WorkbenchError, surgery, training


@pytest.mark.parametrize("count", [503, 499])
@pytest.mark.parametrize("name", ["gpt2", "llama", "bert"])
def test_resizing_gives_the_shapes_of_transformers_and_keeps_the_old_scores(name, count, tmp_path):
    (model, _), (theirs, _), inputs = build(name), build(name), {"input_ids": torch.tensor([[5, 9, 400]])}
    Workbench(model, inputs).resize_embedding(count)
    theirs.resize_token_embeddings(count, mean_resizing=False)
    assert {n: p.shape for n, p in model.named_parameters()} == {n: p.shape for n, p in theirs.named_parameters()}
    torch.testing.assert_close(run(model, inputs)[..., :499], run(theirs, inputs)[..., :499])
    assert model(**inputs, labels=torch.tensor([[1, 2, count - 1]])).loss.isfinite()
    model.save_pretrained(tmp_path)
    assert torch.equal(run(type(model).from_pretrained(tmp_path), inputs), run(model, inputs))


def test_two_new_tokens_of_a_frozen_tied_embedding_can_train_alone(tmp_path):
    model, inputs = build("gpt2")
    wb, weight = Workbench(model, inputs), model.transformer.wte.weight
    old = weight.detach().clone()
    wb.freeze()
    wb.resize_embedding(502)
    assert model.lm_head.weight is model.transformer.wte.weight is weight
    assert not weight.requires_grad
    wb.unfreeze_rows("transformer.wte", [500, 501])
    new = weight[500:].detach().clone()
    wb.set_rates(weight_decay=0.5)
    train(model, {"input_ids": torch.tensor([[4, 500, 501]])}, torch.optim.AdamW(wb.param_groups()))
    assert torch.equal(weight[:500], old)
    assert (weight[500:] != new).all()
    wb.save(tmp_path, changed_only=True)
    assert [t.shape for t in workbench.open_checkpoint(tmp_path / "model.safetensors").values()] == [(2, 16)]
    assert state(workbench.restore(tmp_path, build("gpt2")[0])) == state(model)


def test_old_tokens_keep_their_moments_and_their_mask():
    model, inputs = build("llama")
    wb = Workbench(model, inputs)
    wb.prune("lm_head", amount=0.5)
    wb.attach(optimizer := torch.optim.Adam(wb.param_groups()))
    train(model, inputs, optimizer)
    moments = optimizer.state[model.lm_head.weight]["exp_avg"].clone()
    wb.resize_embedding(504)
    assert torch.equal(optimizer.state[model.lm_head.weight]["exp_avg"], torch.cat([moments, torch.zeros(4, 16)]))
    train(model, inputs, optimizer)
    assert (model.lm_head.weight == 0).sum() == 4000


def test_cutting_off_a_token_of_the_example_changes_nothing():
    model, inputs = build("gpt2")
    before = state(model)
    with pytest.raises(WorkbenchError, match="does not fit"):
        Workbench(model, inputs).resize_embedding(10)
    assert state(model) == before


OPTIMIZERS = {
    "SGD": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9, weight_decay=0.1),
    "fused AdamW": lambda parameters: torch.optim.AdamW(parameters, 0.1, fused=True),
    "decoupled": lambda parameters: decoupled(torch.optim.RMSprop(parameters, 0.01, weight_decay=0.5)),
    "Muon": lambda parameters: torch.optim.Muon(parameters, 0.1),
    "LBFGS": lambda parameters: torch.optim.LBFGS(parameters, max_iter=3),
}


def decoupled(optimizer):
    training.decouple_weight_decay(optimizer)
    return optimizer


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_frozen_rows_hold_against_momentum_and_weight_decay(kind):
    torch.manual_seed(0)
    model, inputs = nn.Sequential(nn.Linear(4, 5, bias=False)), torch.randn(8, 4)
    optimizer = OPTIMIZERS[kind](model.parameters())

    def closure():
        optimizer.zero_grad()
        (loss := (model(inputs) - 1).square().mean()).backward()
        return loss

    optimizer.step(closure)
    surgery.freeze_rows(model, "0", slice(1, 3))
    before = model[0].weight.detach().clone()
    optimizer.step(closure)
    assert (model[0].weight == before).all(1).tolist() == [False, True, True, False, False]
    assert not model[0].weight.grad[1:3].any()


def test_frozen_rows_hold_under_mixed_precision_and_with_sparse_gradients():
    model = nn.Sequential(nn.Embedding(4, 3, sparse=True), nn.Linear(3, 2))
    surgery.freeze_rows(model, "0", [True, False, False, True])
    surgery.freeze_rows(model, "1", -1)
    before = [layer.weight.detach().clone() for layer in model]
    precision = training.MixedPrecision(model, torch.optim.SGD(model.parameters(), 0.1), torch.bfloat16)
    precision.backward(model(torch.arange(4)).sum())
    precision.step()
    precision.to_float32()
    same = [(layer.weight == old).all(1).tolist() for layer, old in zip(model, before, strict=True)]
    assert same == [[True, False, False, True], [False, True]]


def test_frozen_rows_follow_a_cut_and_end_with_unfreezing():
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    for parameter in (model[0].weight, model[0].bias, model[2].weight.T):
        parameter.data[0] = 0
    wb, inputs = Workbench(model, torch.randn(5, 3)), (torch.randn(5, 3),)
    wb.freeze_rows("0", [2])
    wb.slim("0", amount=0.25)
    for held in ([False, True, False], [False] * 3):
        before = model[0].weight.detach().clone()
        train(model, inputs)
        assert (model[0].weight == before).all(1).tolist() == held
        wb.unfreeze("0")


@pytest.mark.parametrize(
    ("target", "rows", "message"),
    [
        ("fc", [5], "5 rows, and 5 is not"),
        ("fc", [], "names no row"),
        ("fc", "0", "'0' is not"),
        ("", 0, "correspond"),
        ("fc", range(10**12), "5 is not"),
        ("fc", slice("a"), "must be indices"),
    ],
)
def test_wrong_rows_are_named(target, rows, message):
    with pytest.raises(WorkbenchError, match=message):
        Workbench(*build("net")).freeze_rows(target, rows)
