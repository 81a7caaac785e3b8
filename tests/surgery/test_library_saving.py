import copy
import inspect
import pickle

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

import workbench
from tests import mixtures
from tests.surgery.models import build, run, state, train
from workbench import Workbench, WorkbenchError

pytestmark = pytest.mark.filterwarnings("ignore:The weights are saved")


def language_model(name):
    return (mixtures.language_model(name), (mixtures.tokens(),)) if name in mixtures.FAMILIES else build(name)


def tuned(name, target=None, **options):
    model, inputs = language_model(name)
    Workbench(model, inputs).add_lora(target, rank=2, seed=0, **options)
    train(model, inputs)
    return model, inputs


@pytest.mark.parametrize(
    ("name", "target"), [("llama", None), ("gpt2", ["lm_head", "*.c_attn"]), ("mixtral", None), ("gpt_oss", None)]
)
def test_a_model_with_lora_comes_back_tuned_and_is_left_as_it_was(name, target, tmp_path):
    model, inputs = tuned(name, target)
    model.save_pretrained(tmp_path / "first")  # it writes the dtype and the class into the config
    assert model.config.tie_word_embeddings == language_model(name)[0].config.tie_word_embeddings
    before = state(model)
    for number, each in enumerate([model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))]):
        each.save_pretrained(tmp_path / str(number), **({"max_shard_size": "20KB"} if number == 1 else {}))
        back = type(model).from_pretrained(tmp_path / str(number))
        torch.testing.assert_close(run(back, inputs), run(model, inputs))
    assert state(model) == before


def test_a_restored_model_and_an_ema_copy_save_their_own_lora(tmp_path):
    model, inputs = build("llama")
    wb, ema = Workbench(model, inputs), copy.deepcopy(model)
    wb.attach(torch.optim.SGD(model.parameters()), ema=ema)
    wb.add_lora(rank=2)
    train(model, inputs)
    train(ema, inputs, steps=1)
    wb.save(tmp_path / "ours")
    for each in (ema, workbench.restore(tmp_path / "ours", build("llama")[0])):
        each.save_pretrained(tmp_path / "theirs")
        torch.testing.assert_close(run(type(model).from_pretrained(tmp_path / "theirs"), inputs), run(each, inputs))


def test_merged_weights_load_into_lora_on_another_base(tmp_path):
    model = tuned("llama")[0]
    model.save_pretrained(tmp_path)
    other = tuned("llama")[0]
    for parameter in other.parameters():
        parameter.data.normal_()
    other.load_state_dict(load_file(tmp_path / "model.safetensors"))
    torch.testing.assert_close(other.state_dict(), model.state_dict())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("llama", lambda wb: wb.add_lora(rank=2, seed=0, dropout=0.1, also_train="lm_head")),
        ("gpt2", lambda wb: wb.add_lora(["lm_head", "*.c_fc"], rank=2, seed=0, freeze=False)),
        ("mixtral", lambda wb: wb.add_lora(rank=2, seed=0)),
        ("llama", lambda wb: wb.factorize("*.up_proj", rank=4)),
    ],
)
def test_trainer_resumes_exactly(name, edit, tmp_path):
    def trained(folder, checkpoint=None):
        model, inputs = language_model(name)
        edit(Workbench(model, inputs))
        options = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 1e-2}
        arguments = transformers.TrainingArguments(folder, **options, use_cpu=True, report_to=[], disable_tqdm=True)
        data = [{"input_ids": row, "labels": row} for row in mixtures.tokens(8)]
        transformers.Trainer(model, arguments, train_dataset=data).train(resume_from_checkpoint=checkpoint)
        return model.state_dict()

    unbroken = trained(tmp_path / "a")
    torch.testing.assert_close(trained(tmp_path / "b", str(tmp_path / "a/checkpoint-2")), unbroken, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "edit"),
    [
        ("insert", lambda wb: wb.insert(nn.Tanh(), after="model.layers.0.mlp")),
        ("replace", lambda wb: wb.replace("*.act_fn", lambda old: nn.Tanh())),
        ("factorize", lambda wb: wb.factorize("*.up_proj", rank=4)),
        ("slim", lambda wb: wb.slim("model.layers.0.mlp.up_proj", amount=0.5)),
    ],
)
def test_what_the_config_cannot_describe_fails_to_load_and_names_the_edit(kind, edit, tmp_path, monkeypatch):
    model, inputs = build("llama")
    wb = Workbench(model, inputs)
    edit(wb)
    wb.add_lora("*.q_proj")
    wb.finalize()
    with pytest.warns(UserWarning, match=f"after {kind}"):
        copy.deepcopy(model).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"after {kind}"):
        type(model).from_pretrained(tmp_path)
    monkeypatch.setattr(type(model), "save_pretrained", lambda self, folder, push_to_hub: pytest.fail("It pushed."))
    with pytest.raises(WorkbenchError, match="Nothing was saved or pushed"):
        model.save_pretrained(tmp_path, push_to_hub=True)
    for _ in range(3):
        wb.undo()
    assert state(model) == state(build("llama")[0])


def test_a_diffusers_model_comes_back_tuned_or_not_at_all(tmp_path):
    import diffusers

    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 2, "sample_size": 4, "norm_num_groups": 4}
    model = diffusers.DiTTransformer2DModel(**sizes, num_embeds_ada_norm=4).eval()
    inputs = (torch.randn(1, 4, 4, 4), torch.tensor([1]), torch.tensor([2]))
    wb = Workbench(model, inputs)
    wb.duplicate("transformer_blocks.1", share=True)
    wb.add_lora(rank=2)
    train(model, inputs)
    assert "variant" in inspect.signature(model.save_pretrained).parameters
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(run(type(model).from_pretrained(tmp_path), inputs), run(model, inputs))
    wb.insert(nn.Tanh(), after="transformer_blocks.0.ff")
    model.save_pretrained(tmp_path)
    with pytest.raises(OSError, match=r"config\.json"):
        type(model).from_pretrained(tmp_path)


@pytest.mark.parametrize("edit", ["head", "head and finalize", "lora", "merged lora"])
def test_embeddings_that_stay_tied_beside_an_untied_head_come_back(edit, tmp_path):
    sizes = {f"{part}_{key}": 1 for part in ("encoder", "decoder") for key in ("layers", "attention_heads", "ffn_dim")}
    config = transformers.BartConfig(vocab_size=20, d_model=8, max_position_embeddings=8, **sizes)
    model, tokens = transformers.BartForConditionalGeneration(config).eval(), torch.tensor([[3, 4, 5]])
    wb = Workbench(model, tokens)
    if "head" in edit:
        wb.replace_head(24)
    else:
        wb.add_lora("lm_head", rank=2)
        nn.init.normal_(model.lm_head.lora.B)
    if " " in edit:
        assert "still needs this package" in wb.finalize().summary
        assert b"workbench" in pickle.dumps(model)
    assert model.model.encoder.embed_tokens.weight is model.model.decoder.embed_tokens.weight
    pickle.loads(pickle.dumps(model)).save_pretrained(tmp_path)
    back, found = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not found["missing_keys"]
    torch.testing.assert_close(back(tokens).logits, model(tokens).logits)
