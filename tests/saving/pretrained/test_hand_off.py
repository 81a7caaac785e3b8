"""What `wb.save_pretrained` writes is loaded here by the plain library, and run on inputs that its check never saw."""

import json

import pytest
import torch
import transformers
from torch import nn

import workbench
from tests import zoo
from tests.models import snapshot
from tests.table.columns import trained_lora
from tests.table.rows import ROWS
from tests.tiny_tokenizers import batch, model_for, sentences, tiny_tokenizer
from workbench import Workbench, WorkbenchError
from workbench.analysis.measure import latency
from workbench.base.files import NotOurs

_SIZES = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "num_hidden_layers": 2}
_SIZES |= {"hidden_size": 36, "intermediate_size": 48}


@pytest.fixture(autouse=True)
def _brief_timing(monkeypatch):
    monkeypatch.setattr(latency, "_SECONDS", 0)
    monkeypatch.setattr(latency, "_PAIRS", (1, 1))


def ids(seed=0):
    return {"input_ids": torch.randint(3, 60, (2, 9), generator=torch.Generator().manual_seed(seed))}


def bench(name):
    return Workbench(ROWS[name].model(), ROWS[name].inputs())


def decoder(name, **sizes):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    return Workbench(kind(kind.config_class(**_SIZES | sizes)).eval(), ids())


@torch.no_grad()
def reloaded(wb, folder, inputs=None, kind=None):
    loaded, inputs = (kind or type(wb.model)).from_pretrained(folder), inputs or ids(5)
    actual, expected = (zoo.outputs(zoo.call(each.eval(), inputs))[0] for each in (loaded, wb.model))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    assert not any(type(each).__module__.startswith(("workbench", "peft")) for each in loaded.modules())
    return loaded


def test_uneven_grouped_heads_are_padded_to_the_widest_and_the_model_is_left_alone(tmp_path):
    wb = decoder("LlamaForCausalLM", hidden_size=24, num_attention_heads=12, num_key_value_heads=3, head_dim=4)
    cuts = {"0.self_attn": 0.67, "1.self_attn": 0.33, "0.mlp": 0.25, "1.mlp": 0.5}
    wb.slim(amount={f"model.layers.{name}": share for name, share in cuts.items()})
    trained_lora(wb, None)
    wb.model.train()
    before = snapshot(wb.model), repr(wb.model.config), torch.get_rng_state().tolist()
    report = wb.save_pretrained(tmp_path)
    assert (snapshot(wb.model), repr(wb.model.config), torch.get_rng_state().tolist()) == before
    loaded = reloaded(wb, tmp_path)
    assert (loaded.config.num_attention_heads, loaded.config.intermediate_size) == (8, 36)
    assert "model.layers.0.self_attn.q_proj.weight" in report.padded
    assert f"{loaded.num_parameters() / 1000:.1f} k parameters (+" in str(report)
    options = {"max_new_tokens": 4, "do_sample": False}
    assert loaded.generate(**ids(5), **options).equal(wb.model.generate(**ids(5), **options))


def test_fused_projections_are_padded_in_each_part_after_a_block_has_gone(tmp_path):
    wb = decoder("Phi3ForCausalLM", num_attention_heads=3, num_hidden_layers=3)
    wb.slim("model.layers.2.mlp", 0.5)
    wb.slim("model.layers.2.self_attn", 0.34)
    wb.remove("model.layers.0")
    wb.save_pretrained(tmp_path)
    assert reloaded(wb, tmp_path).config.num_hidden_layers == 2


def test_an_architecture_that_reads_a_width_for_each_block_is_not_padded(tmp_path):
    sizes = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8, "num_kv_shared_layers": 0}
    sizes |= {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 4, "laurel_rank": 4}
    wb = decoder("Gemma3nForCausalLM", **sizes, activation_sparsity_pattern=[0.0, 0.0])
    wb.slim("model.layers.1.mlp", 0.25)
    assert not wb.save_pretrained(tmp_path).padded
    assert reloaded(wb, tmp_path).config.intermediate_size == [48, 36]


def test_heads_go_into_per_layer_config_where_the_architecture_reads_that(tmp_path):
    sizes = {"num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 4, "mlp_layer_types": ["dense"] * 2}
    wb = decoder("Step3p7TextModel", **sizes, sliding_window=4)
    wb.slim("layers.1.self_attn", 0.34)
    assert not wb.save_pretrained(tmp_path).padded
    assert [each.num_attention_heads for each in reloaded(wb, tmp_path).config.per_layer_config] == [6, 4]


def test_experts_that_went_while_widths_were_uneven(tmp_path):
    wb = bench("Qwen3-MoE")
    wb.slim("model.layers.0.mlp", 0.5, only="MLP units")
    wb.slim(amount=0.25, only="experts")
    wb.save_pretrained(tmp_path)
    assert reloaded(wb, tmp_path).config.num_experts == 3


def test_uneven_numbers_of_experts_are_refused_since_a_router_would_pick_an_empty_one(tmp_path):
    wb = bench("Qwen3-MoE")
    wb.slim("model.layers.0.mlp", 0.25, only="experts")
    with pytest.raises(WorkbenchError, match=r"after 'slim'.*layers\.0\.mlp"):
        wb.save_pretrained(tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_factors_are_multiplied_back_and_folded_norms_return(tmp_path):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic")
    model = transformers.ResNetForImageClassification(config)
    model(torch.randn(4, 3, 16, 16) + 1)  # for the statistics
    wb = Workbench(model.eval(), torch.randn(2, 3, 16, 16))
    wb.fold_norms()
    wb.factorize("resnet.encoder", rank=3)
    wb.replace_head(7, seed=0)
    assert "Multiplied the factors" in str(wb.save_pretrained(tmp_path))
    assert reloaded(wb, tmp_path, (torch.randn(1, 3, 24, 24),)).config.num_labels == 7


def test_lora_on_a_tied_head_and_another_activation_reach_the_config(tmp_path):
    wb = bench("GPT-2")
    wb.replace(None, "activation", to="Mish")
    wb.add_lora("lm_head", rank=2)
    nn.init.normal_(wb.model.lm_head.lora.B)
    wb.save_pretrained(tmp_path)
    config = reloaded(wb, tmp_path).config
    assert (config.activation_function, config.tie_word_embeddings) == ("mish", False)
    assert wb.model.config.tie_word_embeddings


def test_the_adapters_and_saved_modules_of_peft_are_merged(tmp_path):
    import peft

    options = {"r": 2, "target_modules": ["query"], "use_dora": True, "modules_to_save": ["classifier", "pooler"]}
    model = peft.get_peft_model(ROWS["BERT"].model(), peft.LoraConfig(**options)).eval()
    for parameter in (each for each in model.parameters() if each.requires_grad):
        parameter.data += 0.1 * torch.randn_like(parameter)
    before = snapshot(model)
    workbench.save_pretrained(model, tmp_path, inputs=ids())
    assert snapshot(model) == before
    reloaded(Workbench(model), tmp_path, kind=transformers.AutoModelForSequenceClassification)


def test_a_model_of_diffusers_gets_no_local_path(tmp_path):
    row = ROWS["DiT"]
    row.model().save_pretrained(tmp_path / "private")
    wb = Workbench(type(row.model()).from_pretrained(tmp_path / "private"), row.inputs())
    wb.slim("transformer_blocks.0.ff", 0.5)
    report = wb.save_pretrained(tmp_path / "out")
    reloaded(wb, tmp_path / "out", row.inputs(5))
    assert not any(b"private" in file.read_bytes() for file in report.files)
    with pytest.raises(WorkbenchError, match="is a source"):
        wb.save_pretrained(tmp_path / "private", overwrite=True)


def test_a_bfloat16_model_stays_so(tmp_path):
    wb = Workbench(ROWS["Llama"].model().bfloat16(), ids())
    wb.slim("model.layers.0.mlp", 0.5)
    assert wb.save_pretrained(tmp_path).error < 0.01
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda wb: wb.insert(nn.Tanh(), after="model.layers.1.mlp.up_proj"), "after 'insert'.*Linear and Tanh"),
        (lambda wb: wb.replace("model.layers.0.mlp.act_fn", nn.ReLU()), "after 'replace'.*act_fn"),
        (lambda wb: wb.model.lm_head.register_forward_hook(lambda *call: call[2] * 2), "by hand.*output differs"),
    ],
)
def test_what_no_config_expresses_is_refused_by_name_and_the_earlier_folder_stays(tmp_path, edit, message):
    wb = bench("Llama")
    wb.save_pretrained(tmp_path)
    files = {file: file.read_bytes() for file in tmp_path.iterdir()}
    edit(wb)
    with pytest.raises(WorkbenchError, match=message):
        wb.save_pretrained(tmp_path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == files


def test_a_model_of_no_such_library_is_refused(tmp_path):
    with pytest.raises(WorkbenchError, match=r"Only 'body' is"):
        workbench.save_pretrained(nn.ModuleDict({"body": ROWS["Llama"].model()}), tmp_path)


def test_only_its_own_unchanged_files_are_replaced(tmp_path):
    wb = bench("Llama")
    (tmp_path / "notes.txt").write_text("mine")
    wb.save_pretrained(tmp_path)
    wb.remove("model.layers.1")
    wb.save_pretrained(tmp_path)
    for name in ("README.md", "pytorch_model.bin"):
        (tmp_path / name).write_text("mine")
        with pytest.raises(NotOurs, match=name):
            wb.save_pretrained(tmp_path)
        assert (tmp_path / name).read_text() == "mine"
        wb.save_pretrained(tmp_path, overwrite=True)
    assert (tmp_path / "notes.txt").exists()
    assert not (tmp_path / "pytorch_model.bin").exists()
    reloaded(wb, tmp_path)


def test_a_trimmed_vocabulary_comes_with_its_tokenizer_and_token_ids(tmp_path):
    old, texts = tiny_tokenizer(), sentences("abc", 4)
    wb = Workbench(model := model_for(old), batch(old, texts))
    new = wb.trim_vocabulary(old, texts).tokenizer
    wb.close()
    wb = Workbench(model, batch(new, texts))  # as when the cell runs again
    assert wb.trimmed_tokenizer is new
    with pytest.raises(WorkbenchError, match="does not match"):
        wb.save_pretrained(tmp_path, tokenizer=old)
    wb.save_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    loaded = reloaded(wb, tmp_path, batch(tokenizer, texts))
    assert len(tokenizer) == loaded.config.vocab_size < len(old)
    assert loaded.generation_config.eos_token_id == tokenizer.eos_token_id
    assert tokenizer.tokenize(texts[0]) == old.tokenize(texts[0])


@pytest.mark.parametrize("cuts", [True, False])
def test_the_card_of_a_restored_model_has_every_edit_and_takes_no_edited_metric_for_the_first(tmp_path, cuts):
    first, again = (decoder("LlamaForCausalLM", num_attention_heads=3, num_hidden_layers=6) for _ in range(2))
    first.prune(amount=0.25)
    first.freeze("lm_head")
    first.undo()
    workbench.surgery.prune(first.model, amount=0.4)
    second = Workbench(first.model, ids())  # as when the cell runs again
    if cuts:
        second.remove([f"model.layers.{number}" for number in range(4)])
    second.prune(amount=0.5)
    second.save(tmp_path / "saved")
    wb = Workbench(workbench.restore(tmp_path / "saved", again.model), ids())
    wb.set_metric(lambda model: 7, name="score", higher_is_better=True)
    card = wb.save_pretrained(tmp_path / "out").card
    listed = [line.split("`")[1] for line in card.splitlines() if line[:1].isdigit()]
    removal = ["remove(target=[… 4 in all], repair=False)"] * cuts
    assert listed == ["prune(amount=0.25)", "prune(…)", *removal, "prune(amount=0.5)"]
    assert "| score | not measured | 7 |" in card


def test_the_card_has_the_edits_and_figures_after_training_and_keeps_text_as_text(tmp_path):
    wb = bench("Llama")
    size = wb.model.num_parameters()
    wb.set_metric(lambda model: model.config.intermediate_size, name="<b>x</b> | [y](http://z)\n# w")
    torch.save(wb.model.state_dict(), tmp_path / "secret.pt")
    wb.load(tmp_path / "secret.pt")
    wb.slim(amount=0.5, only="MLP units")
    wb.model.model.layers[0].mlp.up_proj.weight.data += 0.01
    card = wb.save_pretrained(tmp_path / "out").card
    assert card == (tmp_path / "out" / "README.md").read_text("utf-8")
    assert "2. `slim(amount=0.5, only=['MLP units']" in card
    assert f"| Parameters | {size / 1000:.1f} k | {wb.model.num_parameters() / 1000:.1f} k |" in card
    assert "not measured" not in card
    assert r"| \<b\>x\</b\> \| \[y\](http\://z) \# w | 48 | 24 |" in card
    assert "secret" not in card
    assert str(tmp_path) not in card + json.dumps(json.loads((tmp_path / "out" / "config.json").read_text()))
