import copy
import gc
import itertools
import signal
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import workbench
from tests.calibrated_models import correlated, residual
from tests.launching import torchrun
from tests.models import convnet, gpt2, snapshot, train
from workbench import Workbench, WorkbenchError, surgery
from workbench.model.journal import Journal
from workbench.model.running.observing import observing
from workbench.surgery.distilling import batches as streams
from workbench.surgery.distilling import loop
from workbench.surgery.distilling.losses import kl_divergence
from workbench.surgery.distilling.teacher import unedited_teacher


def slimmed(dtype=torch.float32):
    """A workbench on a damaged model, the original, and batches."""
    torch.manual_seed(0)
    model = residual(depth=2)[0].to(dtype)
    original, batches = copy.deepcopy(model), list(correlated(16 * 32, 16).to(dtype).split(32))
    wb = Workbench(model, batches[0])
    wb.slim(amount=0.5)
    return wb, original, batches


@torch.no_grad()
def error(model, original):
    """On other inputs than any batch has."""
    with torch.random.fork_rng():
        torch.manual_seed(99)
        inputs = correlated(256, 16).to(next(model.parameters()).dtype)
    return float((model(inputs) - original(inputs)).float().norm() / original(inputs).float().norm())


def sentences(count=16):
    ids = torch.randint(50, (count, 8, 10), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(10) < torch.arange(3, 11)[:, None]).long()
    return [{"input_ids": each, "attention_mask": mask} for each in ids]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_it_wins_back_most_of_a_cut_and_is_undone_exactly(dtype):
    wb, original, batches = slimmed(dtype)
    before, state, generator = error(wb.model, original), snapshot(wb.model), torch.get_rng_state()
    report = wb.distill(batches, steps=60)
    assert error(wb.model, original) < before / 2
    assert "squared relative error" in report.summary
    assert report.loss[1] == report.curve.held_out.min() < report.loss[0]
    assert report.curve.training.count() == report.steps == 60
    assert torch.equal(torch.get_rng_state(), generator)
    assert all(each.dtype == dtype and each.grad is None for each in wb.model.parameters())
    wb.undo()
    assert snapshot(wb.model) == state


@pytest.mark.parametrize("temperature", [1.0, 3.0])
def test_the_loss_and_its_gradient_are_those_of_kl_div(temperature):
    ours, theirs = torch.randn(40, 30_000, dtype=torch.float64).requires_grad_(), torch.randn(40, 30_000).double()
    theirs[:, 0] = -torch.inf
    plain = F.kl_div((ours / temperature).log_softmax(1), (theirs / temperature).softmax(1), reduction="batchmean")
    losses = kl_divergence(ours, theirs, temperature), plain * temperature**2
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(3 * loss, ours) for loss in losses))


def test_logits_get_the_kl_divergence_without_padding():
    def distilled(batches):
        wb = Workbench(gpt2(), batches[0])
        wb.remove("transformer.h.0")
        return wb, wb.distill(batches, steps=4, hidden=1)

    batches = sentences(1) * 2
    wb, report = distilled(batches)
    state = copy.deepcopy(wb.model.state_dict())
    real = batches[0]["attention_mask"].bool()
    ours, theirs = (model(**batches[0]).logits[real].log_softmax(1) for model in (wb.model, gpt2()))
    assert report.loss[1] == pytest.approx(F.kl_div(ours, theirs, reduction="batchmean", log_target=True).item(), 1e-3)
    repadded = [each | {"input_ids": each["input_ids"].where(real, 7)} for each in batches]
    torch.testing.assert_close(distilled(repadded)[0].model.state_dict(), state)


@pytest.mark.parametrize("given", [False, True])
def test_after_a_trim_of_the_vocabulary_the_teacher_reads_its_own_token_ids(given):
    old = torch.tensor([0, 5, 9, 20, 33, 41])[torch.randint(6, (4, 8))]
    wb = Workbench(gpt2(), {"input_ids": old})
    trim = wb.trim_vocabulary(ids=old.unique().tolist())
    batches, options = [{"input_ids": trim.renumber(old)}] * 2, {"teacher": gpt2()} if given else {}
    assert "already matches" in wb.distill(batches, **options).summary
    wb.remove("transformer.h.0")
    report = wb.distill(batches, steps=3, **options)
    ours, theirs = wb.model(**batches[0]).logits.log_softmax(2), gpt2()(old).logits[..., trim.kept].softmax(2)
    assert report.loss[1] == pytest.approx(F.kl_div(ours, theirs, reduction="sum").item() / old.numel(), rel=1e-2)


def test_every_output_is_matched():
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.classes, self.boxes = nn.Linear(16, 3), nn.Linear(16, 4)

        def forward(self, x):
            return {"logits": self.classes(x), "boxes": self.boxes(x)}

    original, batches = Two(), slimmed()[2]
    wb = Workbench(copy.deepcopy(original), batches[0])
    wb.prune("boxes", 0.5)
    before = error(wb.model.boxes, original.boxes)
    wb.distill(batches, steps=30)
    assert error(wb.model.boxes, original.boxes) < 0.8 * before


@pytest.mark.parametrize("budget", [0, 1 << 30])
def test_the_teacher_is_the_unedited_model_and_shares_what_no_edit_overwrote(budget):
    model, inputs = convnet().eval(), torch.randn(8, 3, 8, 8)
    wanted, wb = model(inputs), Workbench(model, inputs, history_budget=budget)
    wb.calibrate([inputs])
    wb.prune("blocks.0", 0.5)
    wb.slim("blocks.0.conv1", 0.5)
    with wb.transaction():
        wb.remove("blocks.1", repair=False)
        wb.fold_norms("blocks")
        wb.add_lora("fc", rank=2)
        state = snapshot(model)
        teacher = unedited_teacher(wb._editor.context, Journal(model)).snapshot
        assert snapshot(model) == state
    with observing(teacher.instance()):
        assert torch.equal(model(inputs), wanted)
    assert teacher.values(model.fc.weight).data_ptr() == model.fc.weight.data_ptr()


def test_masks_frozen_layers_rows_and_groups_hold():
    wb, _, batches = slimmed()
    wb.prune("blocks.0", 0.5)
    wb.freeze("blocks.1.up")
    wb.freeze_rows("head", [0])
    wb.set_rates(1e-2)
    wb.group("blocks.1.down", name="slow", lr=1e-5)
    wb.group("blocks.1.norm", name="still", lr=0)
    before = copy.deepcopy(wb.model.state_dict())
    report = wb.distill(batches, steps=10)
    moved = {name: (each - before[name]).abs() for name, each in wb.model.state_dict().items()}
    assert report.lr == 1e-2
    assert not moved["blocks.0.up.weight"][before["blocks.0.up.weight"] == 0].any()
    assert not any(moved[name].any() for name in moved if name.startswith(("blocks.1.up", "blocks.1.norm")))
    assert not moved["head.weight"][0].any()
    assert 0 < moved["blocks.1.down.weight"].max() < 1e-4 < 1e-2 < moved["head.weight"].max()


def test_with_lora_only_the_adapters_train():
    wb, original, batches = slimmed()
    wb.add_lora(rank=4, seed=0)
    wb.checkpoint_activations()
    before = error(wb.model, original)
    report = wb.distill(batches, steps=40)
    assert report.changed
    assert all(".lora." in name for name in report.changed)
    assert error(wb.model, original) < 0.7 * before


def test_hidden_states_pair_after_blocks_and_channels_have_gone():
    def make(width, depth):
        return nn.Sequential(nn.Linear(16, width), residual(depth=depth, width=width)[0]).eval()

    wb, _, batches = slimmed()
    wb = Workbench(make(16, 4), batches[0])
    wb.remove(["1.blocks.1", "1.blocks.3"])
    wb.slim(amount=0.25, inexact=True)
    assert wb.model[0].out_features == 12
    report = wb.distill(batches, steps=10, hidden=True)
    assert report.pairs == {"1.blocks.0": "1.blocks.0", "1.blocks.1": "1.blocks.3"}

    def unexplained(hidden):
        """The share of the teacher's middle state that no linear map of the student's explains."""
        torch.manual_seed(0)
        teacher, student, inputs = make(24, 4), make(12, 2), torch.cat(batches)
        report = surgery.distill(student, batches, teacher=teacher, steps=60, hidden=hidden, lr=1e-2)
        assert not hidden or report.pairs["1.blocks.0"] == "1.blocks.1"
        with torch.no_grad():
            ours, theirs = student[1].blocks[0](student[0](inputs)), teacher[1].blocks[:2](teacher[0](inputs))
            ours = F.pad(ours, (0, 1), value=1)
            return (ours @ torch.linalg.lstsq(ours, theirs).solution - theirs).norm() / theirs.norm()

    assert unexplained(10) < 0.8 * unexplained(0)


def test_only_a_classifier_matches_hidden_states_by_default():
    def pairs(model, batches, block, **options):
        wb = Workbench(model, batches[0])
        wb.prune(block, amount=0.8)
        return wb.distill(batches, steps=2, **options).pairs

    images, tokens = torch.randn(16, 3, 8, 8).split(4), torch.randint(50, (16, 7)).split(4)
    assert pairs(convnet().eval(), images, "blocks", logits=True)["blocks.0"] == "blocks.0"
    assert not pairs(convnet().eval(), images, "blocks", logits=True, hidden=0)
    assert not pairs(convnet().eval(), images, "blocks", logits=False)
    assert not pairs(gpt2(), tokens, "transformer.h")


def test_a_spike_on_the_way_is_not_divergence(monkeypatch):
    wb, _, batches = slimmed()
    losses = iter([0.3, 2.0])
    monkeypatch.setattr(loop.DistillationLoop, "_held_out_loss", lambda _: next(losses, 0.1))
    assert wb.distill(batches, steps=100).loss == (0.3, 0.1)


def test_it_never_keeps_weights_that_are_worse_on_the_held_out_batches():
    wb, _, batches = slimmed()
    wb.distill(batches, steps=60)
    state = snapshot(wb.model)
    report = wb.distill(batches, steps=3, lr=0.02)
    assert report.curve.held_out.iloc[-1] > report.loss[0] == report.loss[1]
    assert report.summary.startswith("Nothing changed")
    assert snapshot(wb.model) == state


def test_an_earlier_step_is_kept_if_it_did_best():
    wb, original, _ = slimmed()
    batches = [correlated(2, 16), correlated(2, 16)]  # so few that it soon overfits
    report = wb.distill(batches, steps=100, lr=3e-3)
    assert 0 < report.result["best_step"] < 100
    with torch.no_grad():
        losses = [float((wb.model(x) - original(x)).square().sum() / original(x).square().sum()) for x in batches]
    assert report.loss[1] in [pytest.approx(loss, rel=1e-3) for loss in losses]


def test_the_teacher_sees_each_batch_once_and_no_held_out_sample_is_trained_on(monkeypatch):
    _, teacher, batches = slimmed()
    student, taught, trained, checked = residual(depth=1)[0], [], set(), set()
    teacher.register_forward_pre_hook(lambda module, args: taught.append(args[0]))
    student.register_forward_pre_hook(
        lambda module, args: (trained if torch.is_grad_enabled() else checked).update(args[0][:, 0].tolist())
    )
    labeled = torch.utils.data.TensorDataset(torch.cat(batches), torch.zeros(512))
    surgery.distill(student, torch.utils.data.DataLoader(labeled, 32, shuffle=True), teacher=teacher, steps=40)
    assert (len(taught), len(trained), len(checked), trained & checked) == (16, 14 * 32, 2 * 32, set())

    monkeypatch.setattr(streams, "KEPT_BYTES", 3 * batches[0].nbytes)
    assert "only the 3 of 14 batches" in str(surgery.distill(student, iter(batches), teacher=teacher, steps=20))


def test_seconds_end_a_run_on_an_endless_generator(monkeypatch):
    wb, _, _ = slimmed()
    clock = [0.0]

    def tick(module, args):
        clock[0] += 1

    for module in (loop, workbench.surgery.distilling.edit):
        monkeypatch.setattr(module, "time", type("Clock", (), {"monotonic": staticmethod(lambda: clock[0])}))
    wb.model.register_forward_pre_hook(tick)
    report = wb.distill((correlated(32, 16) for _ in itertools.count()), seconds=100)
    assert 94 <= clock[0] <= 100
    assert report.loss[1] < report.loss[0]


def test_autocast_trains_in_bfloat16_and_checks_in_float32():
    wb, original, batches = slimmed()
    seen, before = set(), error(wb.model, original)
    wb.model.head.register_forward_hook(lambda module, args, out: seen.add((out.requires_grad, out.dtype)))
    assert "under autocast" in wb.distill(batches, steps=20, autocast=True).summary
    assert {(True, torch.bfloat16), (False, torch.float32)} <= seen
    assert (True, torch.float32) not in seen
    assert error(wb.model, original) < before


def trained(wb):
    train(wb.model, correlated(8, 16), torch.optim.SGD(wb.model.parameters(), 0.1))


@pytest.mark.parametrize(
    ("prepare", "options", "message"),
    [
        (None, {"lr": 10}, "diverged .* try lr=1 "),
        (None, {"lr": 1e30}, "diverged .* not finite"),
        (lambda wb: wb.replace_head(7), {}, r"do not pair.*\[32, 7\].*\[32, 5\]"),
        (None, {"teacher": nn.Linear(16, 2)}, "do not pair"),
        (None, {"teacher": nn.Linear(3, 5)}, "The teacher rejects batch"),
        (None, {"teacher": "gpt2"}, "must be a torch.nn.Module"),
        (None, {"batches": [torch.ones(2, 16)]}, "at least two batches"),
        (None, {"batches": torch.ones(9, 16)}, "tensor.split"),
        (None, {"batches": None}, "wb.calibrate"),
        (None, {"batches": [torch.ones(2, 16)] * 40 + [torch.ones(2, 3)], "steps": 50}, "rejects batch 40"),
        (None, {"steps": 0}, "1 or more"),
        (None, {"seconds": 0}, "above 0"),
        (lambda wb: wb.freeze(), {}, "Nothing in the model is trainable"),
        (lambda wb: wb.undo(), {}, "no teacher"),
        (trained, {}, "Pass a copy of it as teacher="),
    ],
)
def test_a_clear_error_and_nothing_changes(prepare, options, message):
    wb, _, batches = slimmed()
    prepare and prepare(wb)
    state, steps = snapshot(wb.model), len(wb.recipe)
    with pytest.raises(WorkbenchError, match=message):
        wb.distill(**{"batches": batches, "steps": 5} | options)
    assert (snapshot(wb.model), len(wb.recipe)) == (state, steps)


def test_an_interrupt_rolls_back():
    wb, _, batches = slimmed()
    calls = itertools.count()
    wb.model.register_forward_hook(lambda *_: signal.raise_signal(signal.SIGINT) if next(calls) == 40 else None)
    state = snapshot(wb.model)
    with pytest.raises(KeyboardInterrupt):
        wb.distill(batches)
    assert (snapshot(wb.model), len(wb.recipe), torch.is_grad_enabled()) == (state, 1, True)


def test_a_recipe_and_the_code_name_the_batches_and_the_teacher(tmp_path):
    wb, original, batches = slimmed()
    wb.calibrate(batches[:4])
    assert wb.distill(batches[:4], steps=3).code == "wb.distill(steps=3)"
    report = wb.distill(batches, steps=3, teacher=original)
    assert report.code == "wb.distill(training_batches, steps=3, teacher=teacher)"
    assert "# Define these first: batches, inputs, teacher, training_batches" in wb.code()
    given = {"training_batches": batches, "teacher": original}
    names = {"model": copy.deepcopy(original), "inputs": batches[0], "batches": batches[:4], **given}
    exec(wb.code(), names)
    assert snapshot(names["model"]) == snapshot(wb.model)

    wb.recipe.save(tmp_path / "recipe.yaml")
    other = Workbench(copy.deepcopy(original), batches[0])
    other.calibrate(batches[:4])
    with pytest.raises(WorkbenchError, match="'training_batches', which a recipe only names"):
        other.apply(tmp_path / "recipe.yaml")
    other.apply(tmp_path / "recipe.yaml", callables=given)
    assert snapshot(other.model) == snapshot(wb.model)


def test_a_workbench_that_has_distilled_lets_go_of_its_model():
    wb, _, batches = slimmed()
    wb.distill(batches, steps=2)
    model = weakref.ref(wb.model)
    wb.close()
    gc.collect()
    assert model() is None


def test_two_ranks_end_with_the_same_weights():
    torchrun(Path(__file__).with_name("ranks.py"))
