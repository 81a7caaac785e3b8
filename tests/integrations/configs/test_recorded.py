"""What edits record of configs is enough to repeat them, on a model or on a folder."""

import copy
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import workbench
from tests.integrations.configs import models
from tests.integrations.configs.models import TOKENS, decoder
from tests.zoo import ZOO
from workbench import Workbench, WorkbenchError

DATA = Path(__file__).parent / "data"


def test_edits_saved_by_the_first_release_still_bring_the_config_along(tmp_path):
    config, tokens = transformers.Qwen3Config.from_json_file(DATA / "original.json"), torch.arange(1, 7)[None]
    model = workbench.restore(DATA / "edited-v1", transformers.Qwen3ForCausalLM(config).eval())
    assert config.layer_types == ["sliding_attention", "full_attention", "full_attention"]
    assert (config.intermediate_size, config.vocab_size) == (4, 12)
    expected = load_file(DATA / "edited-v1-output.safetensors")["logits"]
    torch.testing.assert_close(models.reloaded(model, tmp_path)(tokens).logits, expected)


def streamed(model, inputs, block, folder):
    model.save_pretrained(folder / "source")
    wb = Workbench(model, inputs)
    wb.remove(block)
    workbench.apply_to_checkpoint(wb.recipe, folder / "source", folder / "out")
    return type(model).from_pretrained(folder / "out")


def test_a_streamed_removal_cuts_the_per_layer_embeddings_and_overrides(tmp_path):
    loaded = streamed(model := decoder("gemma4_text"), TOKENS, "model.layers.0", tmp_path)
    torch.testing.assert_close(loaded(TOKENS).logits, model(TOKENS).logits)


def test_a_streamed_removal_renumbers_the_alignment_heads(tmp_path):
    model, inputs = ZOO["hf_whisper"]()
    model.generation_config = transformers.GenerationConfig(alignment_heads=[[0, 1], [1, 0]])
    assert streamed(model, inputs, "model.decoder.layers.0", tmp_path).generation_config.alignment_heads == [[0, 0]]


@pytest.mark.parametrize(
    "damage",
    [
        lambda result: next(iter(result["slices"].values())).update(sources=[9]),
        lambda result: next(iter(result["slices"].values())).update(length=0),
        lambda result: result["config"][""]["per_layer_config"][0].update(hidden_act="other"),
    ],
)
def test_damaged_slices_and_overrides_are_refused(damage, tmp_path):
    model = decoder("gemma4_text")
    fresh, wb = copy.deepcopy(model), Workbench(model, TOKENS)
    wb.remove("model.layers.0")
    damage(next(iter(wb.recipe)).result)  # before the save, so that the folder is consistent
    wb.save(tmp_path)
    with pytest.raises(WorkbenchError, match=r"slices of .* do not fit|sets .per_layer_config"):
        workbench.restore(tmp_path, fresh)
    assert len(fresh.model.layers) == fresh.config.num_hidden_layers == 4


def test_a_streamed_removal_keeps_the_stages_of_a_backbone_valid(tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    model, images = transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).eval(), torch.randn(1, 3, 8, 8)
    loaded = streamed(model, images, "encoder.layer.0", tmp_path)
    torch.testing.assert_close(loaded(images).last_hidden_state, model(images).last_hidden_state)
