"""The memory of a step, against what PyTorch's allocator reports of a real one."""

import copy

import pytest
import torch
import torchvision
from torch import optim
from torch.profiler import ProfilerActivity, profile

from workbench import Workbench, WorkbenchError
from workbench.views.collection import without_collection


def allocated_by(work):
    """The result, and the bytes that were allocated and not freed."""
    with without_collection(), profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        result = work()
    return result, sum(
        event.nbytes() for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"
    )


def measured_step(model, batch, loss, make_optimizer):
    optimizer = make_optimizer([each for each in model.parameters() if each.requires_grad])
    value, activations = allocated_by(lambda: loss(model.train(), batch))
    value.backward()
    gradients = sum(each.grad.untyped_storage().nbytes() for each in model.parameters() if each.grad is not None)
    return {"gradients": gradients, "optimizer_state": allocated_by(optimizer.step)[1], "activations": activations}


def cnn():
    model = torchvision.models.mobilenet_v3_small(num_classes=10)
    return model, torch.randn(4, 3, 64, 64), lambda model, batch: model(batch).logsumexp(1).mean()


def transformer():
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=200, n_positions=32, n_embd=32, n_layer=4, n_head=2))
    return model, torch.randint(200, (4, 32)), lambda model, batch: model(batch, labels=batch).loss


@pytest.mark.parametrize(
    ("build", "choice"),
    [
        (cnn, {"freeze": "before:features.6"}),
        (cnn, {"freeze": "features.9"}),
        (cnn, {"freeze": "", "unfreeze": "classifier"}),
        (transformer, {"freeze": "before:transformer.h.2"}),
        (transformer, {"freeze": "", "unfreeze": "kind:norm"}),
        (transformer, "lora"),
    ],
)
def test_a_choice_is_within_15_percent_of_a_measured_step(build, choice):
    model, batch, loss = build()
    wb = Workbench(model, batch)
    full = measured_step(copy.deepcopy(model), batch, loss, optim.AdamW)
    if choice == "lora":
        wb.add_lora("transformer.h.*.attn.c_attn", rank=4)
        table = wb.training_memory(loss=loss)
    else:
        table = wb.training_memory(**choice, loss=loss)
        assert all(each.requires_grad and each.grad is None for each in model.parameters())
        assert table.loc["now", list(full)].to_dict() == pytest.approx(full, rel=0.15)
        for method, target in choice.items():
            getattr(wb, method)(target)
    real = measured_step(model, batch, loss, optim.AdamW)
    assert table.iloc[-1][list(real)].to_dict() == pytest.approx(real, rel=0.15)
    assert table["saved"].iloc[-1] == pytest.approx(sum(full.values()) - sum(real.values()), rel=0.15)


@pytest.mark.parametrize(
    "make", [optim.SGD, optim.Adafactor, lambda p: optim.SGD(p, momentum=0.9), lambda p: optim.Adam(p, amsgrad=True)]
)
def test_the_state_is_that_of_the_attached_optimizer_before_its_first_step(make):
    model, batch, loss = transformer()
    wb = Workbench(model)
    wb.attach(make(model.parameters()))
    table = wb.training_memory()
    assert table["activations"].isna().all()
    real = measured_step(model, batch, loss, make)["optimizer_state"]
    assert table.loc["now", "optimizer_state"] == pytest.approx(real, rel=0.05)


def test_a_batch_that_the_model_rejects_leaves_the_flags_alone(make_net):
    wb = Workbench(model := make_net())
    with pytest.raises(WorkbenchError, match="cannot be measured"):
        wb.training_memory("stem", batch=torch.ones(2, 99))
    assert all(each.requires_grad for each in model.parameters())
