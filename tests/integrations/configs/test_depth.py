"""Configs follow blocks that are removed, repeated and replaced."""

import copy

import pytest
import torch
import transformers
from torch import nn

import workbench
from tests.analysis.channels import architectures, oracle
from tests.integrations.configs import models
from tests.integrations.configs.models import TOKENS, assert_generates_and_reloads, decoder
from tests.zoo import ZOO
from workbench import Workbench, WorkbenchError


def bypassed(model, index):
    model = copy.deepcopy(model)
    model.model.layers[index].register_forward_hook(lambda _, args, output: args[0])
    return model


@pytest.mark.parametrize(("index", "shared"), [(0, 0), (1, 0), (2, 0), (2, 2)])
def test_a_block_takes_its_part_of_the_per_layer_embeddings_along(index, shared, tmp_path):
    model = decoder("gemma4_text", num_kv_shared_layers=shared)
    original, wb = copy.deepcopy(model), Workbench(model, TOKENS)
    assert "plain from_pretrained loads this model" in str(wb.remove(f"model.layers.{index}"))
    torch.testing.assert_close(model(TOKENS).logits, bypassed(original, index)(TOKENS).logits)
    assert_generates_and_reloads(model, tmp_path / "theirs")
    wb.save(tmp_path / "ours")
    assert oracle.state(workbench.restore(tmp_path / "ours", copy.deepcopy(original))) == oracle.state(model)
    wb.undo()
    assert oracle.state(model) == oracle.state(original)


@pytest.mark.parametrize("index", [0, 1])
def test_a_copy_gets_its_part_of_the_per_layer_embeddings(index, tmp_path):
    model = decoder("gemma4_text")
    original, wb = copy.deepcopy(model), Workbench(model, TOKENS)
    wb.duplicate(f"model.layers.{index}")
    torch.testing.assert_close(bypassed(model, index + 1)(TOKENS).logits, original(TOKENS).logits)
    assert_generates_and_reloads(model, tmp_path / "theirs")
    wb.save(tmp_path / "ours")
    assert oracle.state(workbench.restore(tmp_path / "ours", original)) == oracle.state(model)


def test_a_field_that_loading_overrules_is_reported(tmp_path):
    wb = Workbench(decoder("gemma4_text", global_head_dim=8), TOKENS)
    assert "from_pretrained will not load it" in str(wb.remove("model.layers.3"))  # the last must be full attention
    assert models.stale(wb)
    assert not torch.allclose(models.reloaded(wb.model, tmp_path)(TOKENS).logits, wb.model(TOKENS).logits)


def test_a_width_that_only_happens_to_match_the_new_depth_is_left():
    wb = Workbench(*ZOO["hf_bert"]())
    wb.replace("bert.pooler.dense", nn.Sequential(wb.model.bert.pooler.dense))
    depth, width = wb.model.config.num_hidden_layers, wb.model.classifier.in_features
    wb.model.classifier = nn.Linear(width, depth)
    wb.model.config.num_labels = depth + 1
    wb.duplicate("bert.encoder.layer.0")
    assert wb.model.classifier.out_features == len(wb.model.classifier.weight) == depth


@pytest.mark.parametrize("name", ["llama", "qwen3"])
@pytest.mark.parametrize("path", ["model.layers.1", "model.layers.1.self_attn"])
def test_a_donor_takes_the_index_of_its_place_and_its_own_model_is_unharmed(name, path, tmp_path):
    model, donor = decoder(name), decoder(name, seed=1)
    donor.set_attn_implementation("eager")
    before, original = oracle.state(donor), oracle.state(model)
    wb, given = Workbench(model, TOKENS), donor.get_submodule(path.replace("1", "2"))
    wb.replace(path, given)
    assert [block.self_attn.layer_idx for block in model.model.layers] == [0, 1, 2, 3]
    assert all(map(torch.equal, model.get_submodule(path).parameters(), given.parameters()))
    assert name == "llama" or model.config.layer_types == ["sliding_attention"] * 3 + ["full_attention"]
    assert_generates_and_reloads(model, tmp_path)
    assert oracle.state(donor) == before
    wb.undo()
    assert oracle.state(model) == original


def test_a_block_of_the_same_model_can_run_at_a_second_place(tmp_path):
    model = decoder("llama")
    Workbench(model, TOKENS).replace("model.layers.1", model.model.layers[2])
    assert model.model.layers[1].mlp.up_proj.weight is model.model.layers[2].mlp.up_proj.weight
    assert_generates_and_reloads(model, tmp_path)


def test_a_whole_list_can_be_replaced_by_some_of_its_blocks(tmp_path):
    model = decoder("qwen3")
    wb = Workbench(model, TOKENS)
    with pytest.raises(WorkbenchError, match="holds one block twice"):
        wb.replace("model.layers", lambda old: nn.ModuleList([old[0], old[0]]))
    wb.replace("model.layers", lambda old: nn.ModuleList([old[3], old[0], old[1]]))
    assert model.config.layer_types == ["full_attention", "sliding_attention", "full_attention"]
    assert_generates_and_reloads(model, tmp_path)


@pytest.mark.parametrize("edit", ["remove", "duplicate"])
def test_only_the_sub_config_of_the_edited_tower_changes(edit, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
    config = transformers.CLIPConfig(
        text_config=sizes | {"vocab_size": 64}, vision_config=sizes | {"image_size": 8, "patch_size": 4}
    )
    model, inputs = transformers.CLIPModel(config).eval(), {"input_ids": TOKENS, "pixel_values": torch.rand(2, 3, 8, 8)}
    getattr(Workbench(model, inputs), edit)("vision_model.encoder.layers.1")
    assert (config.text_config.num_hidden_layers, config.vision_config.num_hidden_layers) == (
        3,
        2 + 2 * (edit != "remove"),
    )
    models.assert_reloads(model, inputs, tmp_path)


def test_whisper_keeps_its_alignment_heads(tmp_path):
    model, inputs = ZOO["hf_whisper"]()
    model.generation_config.alignment_heads = [[0, 1], [1, 0], [1, 3]]
    model.generation_config._from_model_config = False
    original, wb = copy.deepcopy(model), Workbench(model, inputs)
    wb.remove("model.encoder.layers.0")
    wb.remove("model.decoder.layers.0")
    assert models.reloaded(model, tmp_path / "theirs").generation_config.alignment_heads == [[0, 0], [0, 3]]
    wb.slim("model.decoder.layers.0.encoder_attn", indices=[0], only="heads")
    assert model.generation_config.alignment_heads == [[0, 2]]
    wb.save(tmp_path / "ours")
    assert workbench.restore(tmp_path / "ours", original).generation_config.alignment_heads == [[0, 2]]


@pytest.mark.parametrize(("edit", "depth"), [("remove", 2), ("duplicate", 4)])
def test_a_diffusion_transformer_reloads_at_its_new_depth(edit, depth, tmp_path):
    model, inputs = models.dit()
    before, wb = dict(model.config), Workbench(model, inputs)
    assert "plain from_pretrained loads this model" in str(getattr(wb, edit)("transformer_blocks.1"))
    wb.save(tmp_path / "ours")
    assert workbench.restore(tmp_path / "ours", models.dit()[0]).config.num_layers == depth
    wb.undo()
    assert dict(model.config) == before
    wb.redo()
    assert len(models.assert_reloads(model, inputs, tmp_path / "theirs").transformer_blocks) == depth


@pytest.mark.parametrize(("edit", "out_indices"), [("remove", [1, 3]), ("duplicate", [1, 5])])
def test_a_backbone_keeps_tapping_the_same_blocks(edit, out_indices, tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 4, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    model = transformers.Dinov2Backbone(transformers.Dinov2Config(**sizes, out_indices=[1, 4])).eval()
    original, images = copy.deepcopy(model), torch.randn(1, 3, 8, 8)
    wb = Workbench(model, images)
    getattr(wb, edit)("encoder.layer.1")
    loaded = models.reloaded(model, tmp_path / "theirs")
    assert (loaded.out_indices, loaded.channels) == (model.out_indices, model.channels) == (out_indices, [8, 8])
    torch.testing.assert_close(loaded(images).feature_maps, model(images).feature_maps)
    wb.save(tmp_path / "ours")
    assert oracle.state(workbench.restore(tmp_path / "ours", copy.deepcopy(original))) == oracle.state(model)
    wb.undo()
    assert oracle.state(model) == oracle.state(original)


def test_the_count_of_dense_blocks_follows_a_dense_donor(tmp_path):
    model, inputs = architectures.from_transformers("deepseek_v3", num_hidden_layers=3)
    Workbench(model, inputs).replace("model.layers.1", copy.deepcopy(model.model.layers[0]))
    assert model.config.first_k_dense_replace == 2
    models.assert_reloads(model, inputs, tmp_path)
