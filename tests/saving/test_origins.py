"""What a model was loaded from is never replaced, and only what those files hold is left out of a save."""

import peft
import pytest
import torch
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from safetensors.torch import save_file
from torch.testing import assert_close
from transformers import (
    AutoModelForSequenceClassification,
    DistilBertConfig,
    DistilBertModel,
    MixtralConfig,
    MixtralForCausalLM,
)

import workbench
from tests.models import mlp
from tests.saving.test_destination import contents
from workbench import Workbench, WorkbenchError, open_checkpoint, restore


@pytest.fixture
def classifier(tmp_path):
    """Each call draws another `pre_classifier`, which is no head."""
    torch.manual_seed(0)
    config = DistilBertConfig(vocab_size=20, dim=8, hidden_dim=12, n_layers=1, n_heads=2, max_position_embeddings=9)
    DistilBertModel(config).save_pretrained(tmp_path / "base")
    return lambda: AutoModelForSequenceClassification.from_pretrained(tmp_path / "base")


def unet():
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    return UNet2DModel(block_out_channels=(4,), norm_num_groups=2, layers_per_block=1, add_attention=False, **blocks)


def test_changed_only_keeps_what_was_drawn_or_trained_before_the_first_workbench(classifier, tmp_path):
    model = classifier()
    model.distilbert.embeddings.word_embeddings.weight.data[-1] += 1
    wb = Workbench(model)
    wb.add_lora("*q_lin", rank=1)
    wb.save(tmp_path / "out", changed_only=True)
    assert_close(restore(tmp_path / "out", classifier()).state_dict(), model.state_dict(), rtol=0, atol=0)
    saved = {name for name in open_checkpoint(tmp_path / "out") if "lora" not in name and "classifier" not in name}
    assert saved == {"distilbert.embeddings.word_embeddings.weight"}


def test_changed_only_knows_pretrained_weights_that_were_fused_cast_and_wrapped(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "num_key_value_heads": 2}
    MixtralForCausalLM(MixtralConfig(vocab_size=20, num_hidden_layers=1, **sizes)).save_pretrained(tmp_path / "base")
    model = MixtralForCausalLM.from_pretrained(tmp_path / "base", dtype=torch.bfloat16)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    Workbench(model).save(tmp_path / "out", changed_only=True)
    assert [name for name in open_checkpoint(tmp_path / "out") if "lora" not in name and "lm_head" not in name] == []


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
@pytest.mark.parametrize(
    "write",
    [
        lambda model, path: workbench.convert_checkpoint(model, path, overwrite=True),
        lambda model, path: workbench.save_checkpoint(path, model, overwrite=True),
        lambda model, path: Workbench(model).recipe.save(path, overwrite=True),
    ],
)
def test_no_writer_replaces_what_from_pretrained_read(classifier, tmp_path, write, name):
    model, before = classifier(), contents(tmp_path)
    with pytest.raises(WorkbenchError, match="a source"):
        write(model, tmp_path / "base" / name)
    assert contents(tmp_path) == before
    write(model, tmp_path / "base" / "mine")
    write(model, tmp_path / "base" / "mine")


def test_a_recipe_never_replaces_the_weights_of_a_model_on_the_meta_device(tmp_path):
    save_file(mlp().state_dict(), source := tmp_path / "weights.safetensors")
    with pytest.raises(WorkbenchError, match="a source"):
        Workbench(mlp().to("meta"), weights=source).recipe.save(source, overwrite=True)


def test_a_save_stays_out_of_the_part_of_a_pipeline_that_the_model_came_from(tmp_path):
    DDPMPipeline(unet(), DDPMScheduler()).save_pretrained(tmp_path)
    wb = Workbench(UNet2DModel.from_pretrained(tmp_path, subfolder="unet"))
    with pytest.raises(WorkbenchError, match="a source"):
        wb.save(tmp_path / "unet", overwrite=True)


def test_diffusers_loads_a_stream_of_its_own_model(tmp_path):
    (model := unet()).save_pretrained(tmp_path / "base")
    for wb in (Workbench(model), Workbench(unet().to("meta"), weights=tmp_path / "base")):
        wb.prune(amount=0.5)
    wb.save(tmp_path / "out")
    for loaded in (UNet2DModel.from_pretrained(tmp_path / "out"), restore(tmp_path / "out", unet())):
        assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_save_replaces_a_stand_alone_recipe_only_if_it_has_all_its_steps(tmp_path):
    wb, other = Workbench(mlp()), Workbench(mlp())
    wb.prune(amount=0.3)
    wb.recipe.save(tmp_path / "recipe.yaml")
    other.prune(amount=0.4)
    with pytest.raises(WorkbenchError, match=r"recipe\.yaml' already exists"):
        other.save(tmp_path)
    wb.prune(amount=0.6)
    wb.save(tmp_path)
    assert len(workbench.Recipe.load(tmp_path)) == 2


def test_a_single_checkpoint_does_not_replace_the_best_of_a_run(tmp_path):
    workbench.CheckpointFolder(tmp_path).save(mlp(), epoch=0, metric=1)
    before = contents(tmp_path)
    with pytest.raises(WorkbenchError, match="stand-alone"):
        workbench.save_checkpoint(tmp_path / "best.pth", mlp())
    assert contents(tmp_path) == before


def test_a_name_may_start_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Workbench(model := mlp()).save("~no such user")
    workbench.apply_to_checkpoint({"version": 1, "steps": []}, "~no such user", "~nor this")
    assert workbench.diff(tmp_path / "~nor this", model).identical
