"""Folders as the libraries themselves write them."""

import copy

import pytest
import torch
from torch import nn

import workbench


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))


def train(model, optimizer):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()


def moved(before, after):
    a, b = (torch.cat([each.detach().flatten() for each in side.parameters()]).double() for side in (before, after))
    return float((b - a).norm() / a.norm())


def test_our_folder_with_a_best_that_is_older_than_those_kept(tmp_path):
    model, folder, seen = network(), workbench.CheckpointFolder(tmp_path, keep=2), []
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for epoch, metric in enumerate([0.5, 0.9, 0.6, 0.7, 0.8]):
        train(model, optimizer)
        folder.save(model, optimizer=optimizer, epoch=epoch, metric=metric, extras={"top5": metric + 0.1})
        seen.append(copy.deepcopy(model))
    run = workbench.timeline(tmp_path)
    assert (run.axis, run.steps, run.paths[0].name) == ("epoch", [1, 3, 4], "best.pth")
    assert run.table("speed").loc["3", 3] == pytest.approx(moved(seen[1][3], seen[3][3]) / 2)
    assert list(run.metrics()) == ["metric", "top5"]
    assert run.metrics()["metric"].tolist() == [0.9, 0.7, 0.8]


def test_timm(tmp_path):
    utils = pytest.importorskip("timm.utils")
    model, seen = network(), []
    optimizer, ema = torch.optim.SGD(model.parameters(), 0.1), utils.ModelEmaV2(model, 0.5)
    saver = utils.CheckpointSaver(
        model, optimizer, model_ema=ema, checkpoint_dir=tmp_path, recovery_dir=tmp_path, max_history=2
    )
    for epoch, top1 in enumerate([10.0, 30.0, 20.0, 5.0]):
        train(model, optimizer)
        saver.save_recovery(epoch, 1)
        train(model, optimizer)
        ema.update(model)
        utils.update_summary(
            epoch, {"loss": 1 / top1}, {"top1": top1}, tmp_path / "summary.csv", write_header=not epoch
        )
        saver.save_checkpoint(epoch, top1)
        seen.append(copy.deepcopy(ema.module))
    run = workbench.timeline(tmp_path, ema=True)
    assert [path.name for path in run.paths] == ["checkpoint-1.pth.tar", "checkpoint-2.pth.tar", "last.pth.tar"]
    assert run.duplicates == {tmp_path / "model_best.pth.tar": tmp_path / "checkpoint-1.pth.tar"}
    assert {path.name[:8] for path in run.skipped} == {"recovery"}
    assert run.metrics()["eval_top1"].to_dict() == {0: 10, 1: 30, 2: 20, 3: 5}
    assert run.table("change").loc["0", 3] == pytest.approx(moved(seen[2][0], seen[3][0]))


@pytest.mark.filterwarnings("ignore")
def test_lightning(tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")
    scores = [3.0, 1.0, 2.0, 4.0]

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network()

        def training_step(self, batch, index):
            self.log("score", scores[self.current_epoch], on_step=False, on_epoch=True)
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    saver = lightning.callbacks.ModelCheckpoint(monitor="score", save_top_k=3, save_last=True, filename="{epoch}")
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    trainer = lightning.Trainer(max_epochs=4, logger=lightning.loggers.CSVLogger(tmp_path), callbacks=[saver], **quiet)
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.randn(8, 4), 4))
    trainer.save_checkpoint(f"{saver.dirpath}/final.ckpt")
    run = workbench.timeline(tmp_path)
    assert (run.axis, run.steps, run.layers) == ("step", [2, 4, 6, 8], ["net.0", "net.1", "net.3"])
    assert run.metrics()["score"].to_dict() == {2: 3, 4: 1, 6: 2, 8: 4}
    assert "last.ckpt" in {path.name for path in [*run.duplicates, *run.paths]}
    next(tmp_path.rglob("metrics.csv")).unlink()
    assert workbench.timeline(saver.dirpath).metrics()["score"].to_dict() == {2: 3, 4: 1, 6: 2}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("adapter", [False, True])
def test_trainer(tmp_path, adapter):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    sizes = {
        "vocab_size": 16,
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"])) if adapter else model
    options = {"max_steps": 12, "save_steps": 4, "logging_steps": 2, "report_to": [], "disable_tqdm": True}
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(16, (4, 5))]
    trainer = transformers.Trainer(
        model, transformers.TrainingArguments(tmp_path, use_cpu=True, **options), train_dataset=data
    )
    trainer.train()
    trainer.save_model()
    (tmp_path / "checkpoint-16").mkdir()  # a save that has only just begun
    (tmp_path / "checkpoint-12" / "trainer_state.json").write_text('{"global_st')
    run = workbench.timeline(tmp_path)
    assert (run.axis, run.steps, list(run.skipped)) == ("step", [4, 8, 12], [tmp_path / "checkpoint-16"])
    assert list(run.duplicates.values()) == [tmp_path / "checkpoint-12"]
    assert len(run.layers) == (2 if adapter else 12)
    logged = {row["step"]: row["loss"] for row in trainer.state.log_history if "loss" in row and row["step"] <= 8}
    assert run.metrics()["loss"].to_dict() == logged
    layer = next(layer for layer in reversed(run.layers) if "q_proj" in layer)
    norm = model.get_submodule(layer + ".default" * adapter).weight.norm().item()
    assert run.table("norm").loc[layer, 12] == pytest.approx(norm)
