"""The callbacks in the real trainers: against a plain loop, and resumed against an unbroken run."""

import sys
from types import SimpleNamespace

import pytest
import torch
from torch import optim
from torch.testing import assert_close
from torch.utils.data import DataLoader

from tests.zoo import ZOO
from workbench import Workbench, WorkbenchError, surgery
from workbench.training import GradualPruning, GradualUnfreezing, WarmupCosine, add_trainer_callback, lightning_callback

pytestmark = pytest.mark.filterwarnings("ignore")
QUIET = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False) | {"accelerator": "cpu"}


@pytest.fixture
def make_task(make_net, loss_of):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self, planned, interval):
            super().__init__()
            self.net, self.planned = make_net(), planned
            self.wb = Workbench(self.net)
            if planned:
                self.wb.set_rates(lr=0.01, layer_decay=0.5, weight_decay=0.1)
            every = 2 if interval == "step" else 1
            self.schedules = [
                GradualUnfreezing(self.wb, ["blocks.1", "stem", "blocks.0"], every=every),
                GradualPruning(self.wb, "blocks", amount=0.5, end=3 * every, method="random", seed=1),
            ]
            self.callback = lightning_callback(self.wb, self.schedules, interval=interval, watch={"every": 1})

        def training_step(self, batch, index):
            return loss_of(self.net, 4 * self.current_epoch + index)

        def validation_step(self, batch, index):
            loss_of(self.net)

        def configure_optimizers(self):
            trainable = [each for each in self.parameters() if each.requires_grad]
            optimizer = optim.AdamW(self.wb.param_groups() if self.planned else trainable)
            scheduler = WarmupCosine(optimizer, 16, warmup=2)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    return Task


def fit(task, folder, accumulation, resume=None):
    import lightning

    saving = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    options = {"max_epochs": 4, "accumulate_grad_batches": accumulation, "callbacks": [saving, task.callback]}
    lightning.Trainer(**options, **QUIET).fit(task, DataLoader(range(4)), DataLoader(range(1)), ckpt_path=resume)
    return task


@pytest.mark.parametrize(
    ("planned", "interval", "accumulation"), [(True, "step", 1), (False, "step", 2), (True, "epoch", 2)]
)
def test_lightning_equals_a_plain_loop_and_resumes_exactly(
    planned, interval, accumulation, make_task, loss_of, tmp_path
):
    whole, plain = fit(make_task(planned, interval), tmp_path, accumulation), make_task(planned, interval)
    parts = plain.configure_optimizers()
    plain.wb.attach(optimizer := parts["optimizer"])
    for batch in range(1, 17):
        (loss_of(plain.net, batch - 1) / accumulation).backward()
        if batch % accumulation == 0:
            optimizer.step()
            optimizer.zero_grad()
            parts["lr_scheduler"]["scheduler"].step()
            for schedule in plain.schedules if interval == "step" or batch % 4 == 0 else ():
                schedule.step()
    assert_close(whole.net.state_dict(), plain.net.state_dict(), rtol=0, atol=0)
    assert surgery.sparsity(whole.net.blocks[0].up.weight) == 0.5

    for epoch in (0, 1):
        resumed = fit(make_task(planned, interval), tmp_path / "again", accumulation, tmp_path / f"epoch={epoch}.ckpt")
        assert_close(resumed.net.state_dict(), whole.net.state_dict(), rtol=0, atol=0)
        assert resumed.callback.watcher.samples == whole.callback.watcher.samples[(epoch + 1) * 4 // accumulation :]
        assert not resumed.callback.watcher.is_running

    other = make_task(planned, interval)
    other.callback = lightning_callback(other.wb, other.schedules[:1])
    with pytest.raises(WorkbenchError, match=r"made with \[GradualUnfreezing, GradualPruning\]"):
        fit(other, tmp_path / "other", accumulation, tmp_path / "epoch=0.ckpt")


def run_trainer(folder, optimizer, interval, accumulation, resume=None):
    from transformers import Trainer, TrainingArguments

    model, inputs = ZOO["hf_bert"]()
    wb, every = Workbench(model, inputs), 2 if interval == "step" else 1
    if optimizer != "its own":
        wb.set_rates(lr=0.01, layer_decay=0.5)
    schedules = [
        GradualUnfreezing(wb, ["bert.encoder.layer.1", "bert.encoder.layer.0"], every=every),
        GradualPruning(wb, "bert.encoder", amount=0.5, end=2 * every),
    ]
    settings = TrainingArguments(
        folder,
        max_steps=5,
        save_steps=1,
        save_strategy="no" if resume else "steps",
        per_device_train_batch_size=1,
        gradient_accumulation_steps=accumulation,
        learning_rate=0.01,
        warmup_steps=1,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        logging_strategy="no",
    )
    data = [{"input_ids": inputs["input_ids"][0].roll(n), "labels": n % 2} for n in range(2 * accumulation)]
    given = optim.AdamW(wb.param_groups()) if optimizer == "given" else None
    trainer = Trainer(model, settings, train_dataset=data, optimizers=(given, None))
    add_trainer_callback(trainer, wb, schedules, interval=interval)  # as when a cell runs twice
    callback = add_trainer_callback(trainer, wb, schedules, interval=interval)
    trainer.train(resume_from_checkpoint=resume)
    return model, callback


@pytest.mark.parametrize(
    ("optimizer", "interval", "accumulation"), [("its own", "step", 2), ("given", "step", 1), ("planned", "epoch", 2)]
)
def test_the_trainer_of_transformers_resumes_exactly(optimizer, interval, accumulation, tmp_path):
    whole, callback = run_trainer(tmp_path, optimizer, interval, accumulation)
    assert [each.position for each in callback.schedules] == [5 if interval == "step" else 2] * 2
    first, before = whole.bert.encoder.layer[0].output, ZOO["hf_bert"]()[0].bert.encoder.layer[0].output
    assert not torch.equal(first.dense.bias, before.dense.bias)
    assert surgery.sparsity(first.dense.weight) == 0.5
    for step in (3, 4):
        resumed, callback = run_trainer(
            tmp_path, optimizer, interval, accumulation, str(tmp_path / f"checkpoint-{step}")
        )
        assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
        assert (callback.watcher.samples[0].step, callback.watcher.steps) == (step + 1, 5)


def test_rates_apply_also_without_schedules(make_net):
    wb = Workbench(model := make_net())
    wb.set_rates(0.3)
    trainer = SimpleNamespace(optimizers=[optim.AdamW(model.parameters())])
    lightning_callback(wb).on_fit_start(trainer, model)
    assert {group["lr"] for group in trainer.optimizers[0].param_groups} == {0.3}


def test_a_missing_library_is_named_with_its_install_line(make_net, monkeypatch):
    for name in ("lightning.pytorch", "pytorch_lightning", "transformers"):
        monkeypatch.setitem(sys.modules, name, None)
    wb = Workbench(make_net())
    with pytest.raises(WorkbenchError, match=r"pip install lightning$"):
        lightning_callback(wb)
    with pytest.raises(WorkbenchError, match="pip install 'transformers"):
        add_trainer_callback(None, wb)


def test_schedules_that_a_callback_cannot_run_are_refused(make_net):
    wb = Workbench(make_net())
    with pytest.raises(WorkbenchError, match="not a WarmupCosine"):
        lightning_callback(wb, WarmupCosine(optim.SGD(wb.param_groups()), 4))
    with pytest.raises(WorkbenchError, match="another Workbench"):
        lightning_callback(wb, GradualUnfreezing(Workbench(make_net())))


def test_stages_that_were_frozen_before_a_trainer_wraps_in_ddp_can_be_unfrozen(make_net, train, monkeypatch):
    wb = Workbench(model := make_net())
    callback = lightning_callback(wb, GradualUnfreezing(wb, ["blocks"]), watch=False)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:  # in the order of Lightning's fit
        callback.setup(None, model, "fit")
        wrapped, optimizer = torch.nn.parallel.DistributedDataParallel(model), optim.AdamW(wb.param_groups())
        trainer = SimpleNamespace(optimizers=[optimizer], global_step=0, current_epoch=0, is_last_batch=True)
        callback.on_fit_start(trainer, model)
        callback.on_train_start(trainer, model)
        train(wrapped, optimizer, 2)
        assert torch.equal(model.blocks[0].up.weight, make_net().blocks[0].up.weight)
        trainer.global_step = 1
        callback.on_train_batch_end(trainer, model, None, None, 0)
        train(wrapped, optimizer, 2)
        assert not torch.equal(model.blocks[0].up.weight, make_net().blocks[0].up.weight)
    finally:
        torch.distributed.destroy_process_group()
