import copy
import json
import random

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel, LlamaForCausalLM

import workbench
from tests.saving.streaming.reading import assert_same_bits, read_folder
from workbench import Workbench, WorkbenchError, apply_to_checkpoint
from workbench.base.progress import reporting_to
from workbench.checkpoints import stored
from workbench.checkpoints.reader import weights_of
from workbench.checkpoints.sharded.files import InFile
from workbench.cli import main
from workbench.surgery.pruning.deferred import tiles
from workbench.tensors.deferred import sample_of


def awkward_network(seed):
    """Mixed dtypes, many equal magnitudes, zeros of both signs, infinities and a transposed layer."""
    torch.manual_seed(seed)
    blocks = [nn.Sequential(nn.Conv1d(8, 16, 1), nn.BatchNorm1d(16), nn.ConvTranspose1d(16, 8, 3)) for _ in range(3)]
    model = nn.Sequential(*blocks, nn.Linear(40, 256))
    dtypes = [[torch.float32], [torch.bfloat16], [torch.float16, torch.bfloat16, torch.float64]][seed % 3]
    for parameter in model.parameters():
        values = torch.randn_like(parameter) if seed % 2 else (2 * torch.randn_like(parameter)).round() / 8
        values = values * (torch.rand_like(values) > seed % 5 / 5)
        values.view(-1)[0] = torch.inf
        parameter.data = values.to(random.choice(dtypes))
    return model


@pytest.mark.parametrize("seed", range(15))
def test_any_run_of_prunings_gives_the_bits_that_it_gives_in_memory(tmp_path, seed, monkeypatch):
    monkeypatch.setattr(tiles, "_BAND", 64)
    random.seed(seed)
    model = awkward_network(seed)
    torch.save(model.state_dict(), tmp_path / "source.pth")
    wb = Workbench(model)
    for _ in range(random.randint(1, 5)):
        target, amount = random.choice([None, "1", "3", ["0.2", "3"]]), random.choice([0, 1, *[random.random()] * 8])
        random.choice(
            [
                *[lambda t, a: wb.prune(t, a, scope="global"), lambda t, a: wb.prune(t, a)] * 3,
                lambda t, a: wb.prune(t, pattern=random.choice(["2:4", "1:8"])),
                *[lambda t, a: wb.prune(t, a, pattern="2x4")] * 2,
                lambda t, a: wb.adopt_masks(t),
                lambda t, a: wb.release_masks(t),
                lambda t, a: wb.finalize(),
            ]
        )(target, amount)
    apply_to_checkpoint(wb.recipe, tmp_path / "source.pth", tmp_path / "out", shard_size=5000)
    assert_same_bits(read_folder(tmp_path / "out"), model.state_dict())


@pytest.mark.parametrize("seed", range(8))
def test_cuts_and_tiles_that_straddle_the_chunks_of_a_file(tmp_path, seed, monkeypatch):
    random.seed(seed)
    torch.manual_seed(seed)
    monkeypatch.setattr(stored, "CHUNK", random.choice([7, 50, 333]))
    layers = nn.Conv1d(8, 48, 3), nn.ConvTranspose1d(48, 32, 2), nn.Conv1d(32, 16, 1), nn.Flatten(), nn.Linear(80, 6)
    model = nn.Sequential(*layers).to([torch.float32, torch.bfloat16][seed % 2])
    save_file(model.state_dict(), tmp_path / "source.safetensors")
    wb = Workbench(model, torch.randn(2, 8, 6, dtype=model[0].weight.dtype))
    steps = [
        lambda: wb.slim(amount=0.25, multiple_of=4),
        lambda: wb.prune(pattern="2:4"),
        lambda: wb.prune(amount=0.6, scope="global"),
    ]
    for step in steps[:2] if seed < 2 else random.sample(steps, 3):
        step()
    apply_to_checkpoint(wb.recipe, tmp_path / "source.safetensors", tmp_path / "out")
    assert_same_bits(read_folder(tmp_path / "out"), model.state_dict())


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_the_sample_of_a_tensor_in_a_file_is_that_of_the_tensor(tmp_path, save):
    values = torch.randn(301, 400, generator=torch.Generator().manual_seed(0))
    save(tmp_path / "source.npz", first=np.ones(5), weight=values.numpy())
    sample = InFile(weights_of(workbench.open_checkpoint(tmp_path / "source.npz"))["weight"]).sample()
    assert len(sample) < values.numel()
    assert torch.equal(sample, sample_of(values))


def test_the_command_cuts_removes_and_prunes_a_llama_that_transformers_then_loads(llama, tmp_path, capsys):
    model, inputs, source = llama
    config = json.loads((source / "config.json").read_text())
    del config["head_dim"]  # as in older checkpoints. Derived from the new head count, it would be wrong.
    (source / "config.json").write_text(json.dumps(config))
    before = {file.name: file.read_bytes() for file in source.iterdir()}
    wb = Workbench(model, inputs)
    wb.prune(amount=0.2)
    wb.freeze("model.layers.2")
    wb.remove("model.layers.1")
    wb.slim(amount=0.5)
    wb.prune(amount=0.6, scope="global")
    wb.set_rates(lr=1e-3)
    wb.recipe.save(tmp_path / "recipe.yaml")

    out = tmp_path / "out"
    assert main(["apply", str(tmp_path / "recipe.yaml"), str(source), str(out), "--shard-size", "8 kB"]) == 0
    assert "Wrote" in capsys.readouterr().out
    assert_same_bits(read_folder(out), model.state_dict())
    assert len(list(out.glob("*.safetensors"))) > 2
    assert (out / "tokenizer.json").read_text() == "{}"
    assert {file.name: file.read_bytes() for file in source.iterdir()} == before
    loaded = AutoModelForCausalLM.from_pretrained(out)
    assert (loaded.config.num_hidden_layers, loaded.config.num_attention_heads) == (2, 2)
    assert torch.equal(loaded(**inputs).logits, model(**inputs).logits)

    restored = workbench.restore(out, LlamaForCausalLM.from_pretrained(source))
    assert_same_bits(restored.state_dict(), model.state_dict())
    assert not workbench.surgery.compare_masks(restored, model)
    assert [p.requires_grad for p in restored.parameters()] == [p.requires_grad for p in model.parameters()]


def test_progress_is_shown_for_ranking_and_writing(tmp_path):
    wb = Workbench(nn.Linear(4, 4))
    wb.prune(amount=0.5, scope="global")
    for progress in (True, False):
        shown = {}
        with reporting_to(lambda share, text, shown=shown: shown.update({text.partition(":")[0]: share})):
            apply_to_checkpoint(wb.recipe, wb.model, tmp_path / str(progress), progress=progress)
        assert (list(shown), shown.get("Writing")) == ((["Ranking", "Writing"], 1) if progress else ([], None))


def test_a_tie_and_a_missing_prefix_as_in_gpt2s_own_checkpoint(tmp_path):
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=32, n_layer=2, n_head=4, n_positions=8)).eval()
    save_file(model.transformer.state_dict(), tmp_path / "source.safetensors")
    wb = Workbench(model, torch.randint(50, (2, 6)))
    wb.prune(pattern="2:4")
    wb.prune("lm_head.weight", 0.3)
    wb.slim(amount=0.25, only="MLP units")
    report = apply_to_checkpoint(wb.recipe, tmp_path / "source.safetensors", tmp_path / "out")
    expected = {name: tensor for name, tensor in model.state_dict().items() if name != "lm_head.weight"}
    assert_same_bits(read_folder(tmp_path / "out"), expected)
    assert "no config.json" in repr(report)


def test_renaming_on_both_sides_and_casting(tmp_path):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
    torch.save({"model": {f"net_{name}": t for name, t in model.state_dict().items()}}, tmp_path / "source.pth")
    wb = Workbench(model)
    wb.prune(amount=0.5)
    wb.recipe.save(tmp_path / "recipe.json")
    paths = [str(tmp_path / name) for name in ("recipe.json", "source.pth", "out")]
    assert main(["apply", *paths, "--rename", "re:^net_=", "--rename-output", "^1=norm", "--dtype", "bf16"]) == 0
    expected = {name.replace("1.", "norm."): tensor for name, tensor in model.bfloat16().state_dict().items()}
    assert_same_bits(read_folder(tmp_path / "out"), expected)


def test_a_recipe_typed_by_hand_is_planned_on_the_model_that_the_config_describes(llama, tmp_path):
    model, inputs, source = llama
    (tmp_path / "recipe.yaml").write_text(
        "version: 1\nsteps:\n"
        "- edit: remove\n  request: {target: model.layers.0}\n"
        "- edit: slim\n  request: {amount: 0.25, only: MLP units, scores: magnitude}\n"
        "- edit: prune\n  request: {amount: 0.5, scope: global}\n"
    )
    apply_to_checkpoint(tmp_path / "recipe.yaml", source, tmp_path / "out", dtype="float16")
    Workbench(model, inputs).apply(tmp_path / "recipe.yaml")
    assert_same_bits(read_folder(tmp_path / "out"), model.half().state_dict())
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert (config["num_hidden_layers"], config["intermediate_size"], config["dtype"]) == (2, 36, "float16")

    (source / "config.json").unlink()
    with pytest.raises(WorkbenchError, match=r"Step 1 .*no recorded result"):
        apply_to_checkpoint(tmp_path / "recipe.yaml", source, tmp_path / "other")


def test_names_that_only_the_model_can_match_are_matched_through_the_config(llama, tmp_path):
    model, _, source = llama
    old_style = {name.replace("model.layers.", "blocks."): tensor for name, tensor in model.state_dict().items()}
    save_file(old_style, source / "model.safetensors")
    wb = Workbench(model)
    wb.prune(amount=0.5, scope="global")
    apply_to_checkpoint(wb.recipe, source / "model.safetensors", tmp_path / "out")
    assert_same_bits(read_folder(tmp_path / "out"), model.state_dict())


def test_uneven_widths_say_that_they_need_restore(llama, tmp_path):
    model, inputs, source = llama
    wb = Workbench(model, inputs)
    wb.slim("model.layers.1.mlp", 0.5, only="MLP units")
    assert "workbench.restore" in repr(apply_to_checkpoint(wb.recipe, source, tmp_path / "out"))
    with torch.device("meta"):
        empty = LlamaForCausalLM(model.config).bfloat16()
    assert_same_bits(workbench.restore(tmp_path / "out", empty).state_dict(), model.state_dict())


def test_a_folder_of_format_version_1_restores(request):
    model = workbench.restore(request.path.parent / "data" / "streamed-v1", nn.Sequential(nn.Linear(2, 2)))
    assert model[0].weight.tolist() == [[0, 0], [3, 4]]
    assert workbench.surgery.get_masks(model)["0.weight"].tolist() == [[False, False], [True, True]]
    assert not model[0].bias.requires_grad


def test_a_cut_planned_from_the_files_is_the_same_cut_when_its_recipe_is_applied_in_memory(llama, tmp_path):
    model, inputs, source = llama
    planned = Workbench(copy.deepcopy(model).to("meta"), inputs, weights=source)
    planned.slim(amount=0.25, only="MLP units")
    apply_to_checkpoint(planned.recipe, source, tmp_path / "out")
    Workbench(model, inputs).apply(planned.recipe)
    assert_same_bits(read_folder(tmp_path / "out"), model.state_dict())
