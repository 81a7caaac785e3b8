"""The groups, masks and schedules inside other people's training loops."""

import copy

import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close
from torch.utils.data import DataLoader

from tests.zoo import ZOO
from workbench import Workbench, surgery
from workbench.training import GradualUnfreezing, WarmupCosine, decouple_weight_decay

pytestmark = pytest.mark.filterwarnings("ignore")


def test_lightning_trains_exactly_as_a_plain_loop_does_and_resumes(make_net, loss_of, train, tmp_path):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = make_net()
            self.wb = Workbench(self.net)
            self.wb.prune("blocks", amount=0.5)
            self.wb.set_rates(lr=0.01, layer_decay=0.5, weight_decay=0.1)
            self.unfreezing = GradualUnfreezing(self.wb)

        def training_step(self, batch, index):
            return loss_of(self.net, self.global_step)

        def configure_optimizers(self):
            optimizer = optim.Adam(self.wb.param_groups())
            decouple_weight_decay(optimizer)
            scheduler = WarmupCosine(optimizer, 8, warmup=2)
            self.wb.attach(optimizer, scheduler=scheduler)
            self.watcher = self.wb.watch(every=1)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

        def on_train_epoch_end(self):
            self.unfreezing.step()

        def on_save_checkpoint(self, checkpoint):
            checkpoint["unfreezing"] = self.unfreezing.state_dict()

        def on_load_checkpoint(self, checkpoint):
            self.unfreezing.load_state_dict(checkpoint["unfreezing"])

    def fit(task, epochs, **options):
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        trainer = lightning.Trainer(max_epochs=epochs, accelerator="cpu", default_root_dir=tmp_path, **quiet)
        trainer.fit(task, DataLoader(range(2)), **options)
        return trainer

    fit(Task(), 2).save_checkpoint(tmp_path / "last.ckpt")
    resumed, plain = Task(), Task()
    fit(resumed, 4, ckpt_path=tmp_path / "last.ckpt")
    parts = plain.configure_optimizers()
    for epoch in range(4):
        train(plain.net, parts["optimizer"], 2, parts["lr_scheduler"]["scheduler"], first=2 * epoch)
        plain.unfreezing.step()
    assert_close(resumed.net.state_dict(), plain.net.state_dict(), rtol=0, atol=0)
    assert surgery.sparsity(resumed.net.blocks[0].up.weight) == 0.5
    assert resumed.watcher.samples[-1].gradient_norm == plain.watcher.samples[-1].gradient_norm > 0


@pytest.mark.parametrize("our_schedule", [False, True])
def test_the_trainer_of_transformers_steps_each_group_at_its_own_rate(our_schedule, tmp_path):
    from transformers import Trainer, TrainingArguments

    model, inputs = ZOO["hf_bert"]()
    wb = Workbench(model, inputs)
    wb.freeze("bert.embeddings")
    wb.prune("bert.encoder.layer.1", amount=0.5)
    wb.set_rates(lr=0.01, layer_decay=0.5)
    optimizer = optim.AdamW(wb.param_groups())
    watcher, before = wb.watch(optimizer), copy.deepcopy(model)
    settings = TrainingArguments(
        tmp_path, max_steps=1, save_steps=1, use_cpu=True, report_to=[], disable_tqdm=True, logging_strategy="no"
    )
    data = [{"input_ids": ids, "labels": label} for label, ids in enumerate(inputs["input_ids"])]
    scheduler = WarmupCosine(optimizer, 4) if our_schedule else None
    Trainer(model, settings, train_dataset=data, optimizers=(optimizer, scheduler)).train()

    def largest_move(path):  # Adam's first step moves a weight by its group's rate
        return (model.get_submodule(path).weight - before.get_submodule(path).weight).abs().max().item()

    assert largest_move("classifier") == pytest.approx(0.01, rel=1e-3)
    for index in range(3):
        assert largest_move(f"bert.encoder.layer.{index}.output.dense") == pytest.approx(0.01 / 2 ** (3 - index), 1e-2)
    assert largest_move("bert.embeddings.word_embeddings") == 0
    layers = (each for each in model.bert.encoder.layer[1].modules() if isinstance(each, nn.Linear))
    assert surgery.sparsity([layer.weight for layer in layers]) == 0.5
    assert watcher.steps == 1
    assert torch.load(tmp_path / "checkpoint-1" / "scheduler.pt", weights_only=True)["last_epoch"] == 1


@pytest.mark.parametrize("given", [False, True])
def test_what_accelerate_has_prepared_is_attached_and_decays_as_adamw_does(given, make_net, train):
    from accelerate import Accelerator

    models = make_net(), make_net()
    for model, kind in zip(models, (optim.Adam, optim.AdamW), strict=True):
        optimizer = kind(model.parameters(), 0.01, weight_decay=0.5)
        if kind is optim.Adam:
            optimizer = Accelerator(cpu=True).prepare(optimizer)
            decouple_weight_decay(optimizer)
        scheduler = optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)
        scheduler = Accelerator(cpu=True).prepare(scheduler) if kind is optim.Adam else scheduler
        wb = Workbench(model)
        wb.attach(optimizer, scheduler=scheduler if given else None)
        wb.set_rates(lr=0.02, layer_decay=0.5)
        wb.freeze("stem")  # a bias before a BatchNorm has only rounding for a gradient
        train(model, optimizer, 2, scheduler)
    assert_close(models[0].state_dict(), models[1].state_dict())
