"""Small valid files of each kind that the package parses, and what a user does with them.

A subject writes its files into a folder, and returns the function that uses them.
"""

import argparse
import json
import random
import shutil
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import workbench
from tests.fuzzing.mutations import mutated
from tests.models import convnet

TESTS = Path(__file__).parents[1]
SUBJECTS = {}


def subject(write):
    SUBJECTS[write.__name__] = write
    return write


def _model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.ReLU(), nn.Linear(8, 2))


def _bench():
    return workbench.Workbench(_model(), torch.ones(2, 8))


def _write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def _exploring(path, original=None):
    original = original or _model().state_dict()

    def use():
        checkpoint = workbench.open_checkpoint(path)
        repr(checkpoint), checkpoint.table(), repr(workbench.diff(original, checkpoint)), dict(checkpoint.extras)
        if "optimizer" in checkpoint.extras:
            checkpoint.optimizer_table()

    return use


@subject
def gguf(folder):
    from tests.checkpoints.foreign.writers import write_gguf

    tensors = {"blk.0.attn_q.weight": torch.randn(4, 32), "output_norm.weight": torch.randn(4)}
    metadata = {"llama.block_count": 1, "llama.attention.head_count": 1, "tokens": ["a", "bc"], "ids": [1, 2]}
    path = write_gguf(folder / "model.gguf", tensors, "llama", "Q8_0", metadata)
    return _exploring(path, {"model.layers.0.self_attn.q_proj.weight": tensors["blk.0.attn_q.weight"]})


@subject
def onnx(folder):
    from onnxruntime.quantization import quantize_dynamic

    from tests.checkpoints.foreign.writers import export

    quantize_dynamic(export(_model(), path := folder / "model.onnx", torch.ones(1, 1, 8)), path)
    return _exploring(path)


@subject
def shards(folder):
    state = _model().state_dict()
    places = {name: f"model-0000{1 + index % 2}-of-00002.safetensors" for index, name in enumerate(state)}
    for shard in set(places.values()):
        save_file({name: state[name] for name in state if places[name] == shard}, folder / shard, {"format": "pt"})
    _write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": 424}, "weight_map": places})
    return _exploring(folder)


def _training_state():
    model = _model()
    model(torch.ones(8)).sum().backward()
    (optimizer := torch.optim.Adam(model[3].parameters())).step()
    extras = {"args": argparse.Namespace(lr=0.1), "mean": np.ones(2), "path": Path("a"), "epoch": 3, "ids": {1, 2}}
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), **extras}


@subject
def pickle(folder):
    torch.save(_training_state(), folder / "last.pth")
    return _exploring(folder)


@subject
def legacy_pickle(folder):
    torch.save({"teacher": _model(), "epoch": 3}, folder / "last.bin", _use_new_zipfile_serialization=False)
    return _exploring(folder)


@subject
def npz(folder):
    np.savez(folder / "model.npz", **{name: each.numpy() for name, each in _model().state_dict().items()})
    return _exploring(folder)


def _quantized(folder, tensors, settings):
    save_file(tensors, folder / "model.safetensors")
    _write_json(folder / "config.json", {"quantization_config": settings})
    return _exploring(folder, {"0.weight": torch.ones(32, 64)})


@subject
def gptq(folder):
    packed = load_file(TESTS / "checkpoints/companions/data/packed.safetensors")
    tensors = {f"0.{name}": packed[f"gptq3.{name}"] for name in ("qweight", "qzeros", "scales", "g_idx")}
    tensors |= {f"1.{name}": packed[f"gptq4.{name}"] for name in ("qweight", "qzeros", "scales")}
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": False, "checkpoint_format": "gptq"}
    return _quantized(folder, tensors, settings)


@subject
def scaled(folder):
    tensors = {"0.weight_packed": torch.ones(32, 8, dtype=torch.int32), "0.weight_scale": torch.ones(32, 2)}
    tensors |= {"0.weight_shape": torch.tensor([32, 64]), "0.weight_zero_point": torch.ones(4, 2, dtype=torch.int32)}
    tensors |= {"1.weight": torch.ones(6, 6).to(torch.float8_e4m3fn), "1.weight_scale_inv": torch.ones(2, 2)}
    tensors |= {"2.weight_g": torch.ones(2, 1), "2.weight_v": torch.ones(2, 3)}
    groups = {"group_0": {"weights": {"num_bits": 4, "group_size": 32}}}
    return _quantized(folder, tensors, {"config_groups": groups, "weight_block_size": [4, 4]})


@subject
def bitsandbytes(folder):
    state = {"shape": [32, 64], "blocksize": 64, "nested_blocksize": 256, "nested_offset": 0.5}
    codes = {"": [[1]] * 1024, ".absmax": [1] * 32, ".quant_state.bitsandbytes__nf4": list(json.dumps(state).encode())}
    tensors = {f"0.weight{name}": torch.tensor(each, dtype=torch.uint8) for name, each in codes.items()}
    sizes = {"quant_map": 16, "nested_absmax": 1, "nested_quant_map": 256}
    tensors |= {f"0.weight.{name}": torch.ones(size) for name, size in sizes.items()}
    tensors |= {"1.weight": torch.ones(2, 2).char(), "1.SCB": torch.ones(2), "1.weight_format": torch.tensor(0).byte()}
    return _quantized(folder, tensors, {})


@subject
def adapter(folder):
    (wb := _bench()).add_lora("0", rank=2, also_train="3")
    wb.save_adapter(folder)
    config = json.loads((folder / "adapter_config.json").read_text())
    _write_json(folder / "adapter_config.json", config | {"rank_pattern": {"0": 2}, "alpha_pattern": {"0": 4}})

    def use():
        _exploring(folder)()
        _bench().load_adapter(folder)
        _bench().merge([folder], base=_model())

    return use


_RECIPE = """version: 1
steps:
  - {edit: freeze, request: {target: "before:3"}}
  - {edit: prune, request: {target: {select: ["kind:linear"], exclude: "3"}, amount: 0.5, scope: global, seed: 1}}
  - {edit: set_rates, request: {lr: 1e-3, layer_decay: 0.75, weight_decay: 0.1}}
  - {edit: quantize, request: {target: "0", bits: 4, group_size: 4}}
  - {edit: replace_head, request: {num_classes: 3}}
  - {edit: add_lora, request: {target: "3", rank: 2, alpha: 4, dropout: 0.1}}
"""


@subject
def typed_recipe(folder):
    (folder / "recipe.yaml").write_text(_RECIPE)
    return lambda: ((wb := _bench()).apply(folder / "recipe.yaml"), wb.code())


def _edited():
    (wb := _bench()).prune("0", amount=0.5)
    wb.replace("3", nn.Linear(8, 3))
    wb.quantize("3", bits=4)
    wb.group("3", lr=0.1)
    wb.factorize("0", rank=2)
    return wb


@subject
def saved_recipe(folder):
    _edited().recipe.save(folder / "recipe.json")
    return lambda: ((wb := _bench()).apply(folder / "recipe.json"), wb.code())


@subject
def targets(folder):
    wb = _bench()
    for index, text in enumerate(
        ["re:[0-3]{1}(\\.w.*)?", "*.[wb]?*", "before:3", "kind:norm", "class:torch.nn.Linear"]
    ):
        (folder / f"{index}.txt").write_text(text)
    return lambda: [wb.select(path.read_text(errors="replace")) for path in sorted(folder.iterdir())]


def _following(folder):
    return lambda: (repr(run := workbench.timeline(folder)), run.metrics())


@subject
def trainer_run(folder):
    for step in (5, 10):
        log = [{"step": at, "epoch": at / 10, "loss": 1 / at} for at in range(1, step, 4)]
        _write_json(folder / f"checkpoint-{step}/trainer_state.json", {"global_step": step, "log_history": log})
        save_file({"weight": torch.ones(2) * step}, folder / f"checkpoint-{step}/model.safetensors")
    torch.save(_training_state()["optimizer"], folder / "checkpoint-10/optimizer.pt")
    return _following(folder)


@subject
def lightning_run(folder):
    for epoch in range(2):
        callbacks = {"ModelCheckpoint": {"monitor": "loss", "best_k_models": {f"{epoch}.ckpt": torch.tensor(0.5)}}}
        state = {"state_dict": {"w": torch.ones(2) * epoch}, "epoch": epoch, "global_step": 4 * epoch + 4}
        torch.save(state | {"callbacks": callbacks}, folder / f"{epoch}.ckpt")
    (folder / "metrics.csv").write_text("epoch,loss,step\n0,0.5,3\n1,,5\n1,0.25,7\n")
    return _following(folder)


@subject
def our_run(folder):
    model, run = _model(), workbench.CheckpointFolder(folder, mode="min")
    workbench.Workbench(model).prune("0", amount=0.5)
    for epoch in range(2):
        run.save(model, epoch=epoch, metric=0.5, optimizer=torch.optim.SGD(model.parameters()))
    (folder / "summary.csv").write_text("epoch,train_loss,eval_top1\n0,0.5,20\n1,0.25,30\n")

    def use():
        _following(folder)()
        fresh = _model()
        workbench.resume(folder / "checkpoint-epoch0001.pth", fresh, optimizer=torch.optim.SGD(fresh.parameters()))

    return use


@subject
def saved_model(folder):
    (wb := _edited()).save(folder)

    def use():
        restored = workbench.restore(folder, _model())
        torch.testing.assert_close(restored.state_dict(), wb.model.state_dict(), rtol=0, atol=0)

    return use


@subject
def saved_model_v1(folder):
    """It has no checksums, so changes reach the code that replays its steps."""
    shutil.copytree(TESTS / "saving/data/saved-v1", folder, dirs_exist_ok=True)
    return lambda: workbench.restore(folder, convnet())


class Fuzzer:
    def __init__(self, name, folder):
        torch.manual_seed(0)
        self.name, self.use = name, SUBJECTS[name](folder)
        self.use()
        self.files = {path: path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}

    def damage(self, seed):
        """Change one of the files, put the others back, and return its path."""
        chance = random.Random(f"{self.name} {seed}")
        chosen = chance.choice(list(self.files))
        for path, data in self.files.items():
            path.write_bytes(mutated(path.name, data, chance) if path == chosen else data)
        return chosen
