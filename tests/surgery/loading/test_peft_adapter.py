"""peft is the oracle: we load what it saves, and it loads what we save."""

import copy
import json
import warnings

import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import workbench
from tests import mixtures
from tests.models import gpt2, mlp, rows, snapshot
from workbench import Workbench, WorkbenchError
from workbench.checkpoints.peft.reading import read_adapter, with_adapter
from workbench.checkpoints.reader import read_checkpoint, weights_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
TOKENS = torch.tensor([[1, 2, 3, 4]])


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.token = nn.Embedding(10, 8), nn.Parameter(torch.randn(8))
        self.conv, self.norm = nn.Conv1d(8, 8, 3, padding=1, padding_mode="reflect"), nn.BatchNorm1d(8)
        self.depthwise = nn.Conv1d(8, 8, 3, padding=1, groups=8)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.fc, self.block = nn.Linear(8, 8), nn.ModuleDict({"fc": nn.Linear(8, 8)})
        self.head = nn.Linear(8, 3)

    def forward(self, ids):
        x = self.depthwise(self.norm(self.conv((self.table(ids) + self.token).mT))).mT
        return self.head(self.block["fc"](self.fc(self.attention(x, x, x)[0]).tanh()))


def llama(tied=False, kind=transformers.LlamaForCausalLM):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    return kind(transformers.LlamaConfig(vocab_size=20, tie_word_embeddings=tied, pad_token_id=0, **sizes))


MODELS = {
    "mixed": Mixed,
    "gpt2": gpt2,
    "llama": llama,
    "tied": lambda: llama(tied=True),
    "classifier": lambda: llama(kind=transformers.LlamaForSequenceClassification),
    "mixtral": lambda: mixtures.language_model("mixtral"),
    "gpt_oss": lambda: mixtures.language_model("gpt_oss"),
}


def built(name):
    torch.manual_seed(0)
    return MODELS[name]().eval()


@torch.no_grad()
def output(model):
    result = model.eval()(TOKENS)
    return getattr(result, "logits", result)


@torch.no_grad()
def tune(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(torch.randn_like(parameter), alpha=0.1)


def same(left, right):
    torch.testing.assert_close(left, right, atol=2e-5, rtol=1e-4)


def saved_by_peft(name, folder, **options):
    model = peft.get_peft_model(built(name), peft.LoraConfig(**{"r": 2, "lora_alpha": 6} | options))
    tune(model)
    model.save_pretrained(folder)
    return output(model)


def loaded_by_peft(model, folder):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        return peft.PeftModel.from_pretrained(model, folder)


EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
PATTERNS = {"rank_pattern": {"1.self_attn.q_proj": 3, "up_proj": 4}, "alpha_pattern": {r"0\..*v_proj": 1.5}}
CASES = {
    "patterns": ("llama", {"target_modules": "all-linear", "use_rslora": True, **PATTERNS}),
    "some layers": ("llama", {"target_modules": ["v_proj"], "layers_to_transform": [1], "lora_dropout": 0.1}),
    "Conv1D": ("gpt2", {"target_modules": ["c_proj", "c_attn"], "fan_in_fan_out": True, "bias": "lora_only"}),
    "Conv1D and Linear": ("gpt2", {"target_modules": ["c_proj", "lm_head", "wte"], "bias": "all"}),
    "convs": ("mixed", {"target_modules": ["table", "conv", "attention"], "modules_to_save": ["head", "norm"]}),
    "attention's rank": ("mixed", {"target_modules": ["attention"], "rank_pattern": {"attention": 3}, "bias": "all"}),
    "new head": ("classifier", {"target_modules": ["v_proj"], "task_type": "SEQ_CLS"}),
    "untied head": ("tied", {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]}),
    "both untied": ("tied", {"target_modules": ["v_proj"], "modules_to_save": ["lm_head", "embed_tokens"]}),
    "tie kept": (
        "tied",
        {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "tied factors": ("tied", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "experts": ("mixtral", {"target_modules": "all-linear"}),
    "transposed experts": ("gpt_oss", {"target_modules": ["q_proj"], "target_parameters": EXPERTS}),
}


@pytest.mark.parametrize("case", CASES)
def test_an_adapter_of_peft_gives_its_output_and_goes_back_to_it(case, tmp_path):
    name, options = CASES[case]
    wanted = saved_by_peft(name, tmp_path / "theirs", **options)
    wb = Workbench(built(name), TOKENS)
    before, plain = snapshot(wb.model), output(wb.model)
    assert not torch.allclose(plain, wanted, atol=1e-3)
    wb.load_adapter(tmp_path / "theirs")
    same(output(wb.model), wanted)
    wb.save_adapter(tmp_path / "ours")
    same(output(loaded_by_peft(built(name), tmp_path / "ours")), wanted)
    wb.save(tmp_path / "whole")
    same(output(workbench.restore(tmp_path / "whole", built(name))), wanted)
    wb.merge_lora()
    same(output(wb.model), wanted)
    wb.undo()
    wb.undo()
    assert snapshot(wb.model) == before
    assert torch.equal(output(wb.model), plain)


@pytest.mark.parametrize("version", ["0.19.1", "0.21.1.dev0@abc", "0.21.1"])
def test_attention_of_an_earlier_peft_is_read_as_peft_reads_it(version, tmp_path):
    saved_by_peft("mixed", tmp_path, target_modules=["attention"], peft_version=version)
    model = built("mixed")
    workbench.surgery.load_adapter(model, tmp_path)
    same(output(model), output(loaded_by_peft(built("mixed"), tmp_path)))


def test_what_peft_would_train_trains(tmp_path):
    saved_by_peft("mixed", tmp_path, target_modules=["conv"], modules_to_save=["head"], bias="lora_only")
    wb = Workbench(built("mixed"))
    wb.load_adapter(tmp_path)
    training = {name for name, parameter in wb.model.named_parameters() if parameter.requires_grad}
    assert training == {"conv.lora.A", "conv.lora.B", "conv.bias", "head.weight", "head.bias"}


OURS = {
    "default": ("llama", lambda wb: wb.add_lora(rank=3, alpha=7)),
    "ranks": ("gpt2", lambda wb: [wb.add_lora("*.c_proj", rank=2), wb.add_lora(["*.c_fc", "transformer.wte"], rank=5)]),
    "names that end alike": ("mixed", lambda wb: wb.add_lora("fc", rank=2, also_train=["token", "norm", "block"])),
    "half of attention": ("mixed", lambda wb: wb.add_lora(["attention.out_proj", "conv"], rank=2, alpha=3)),
    "grouped": ("mixed", lambda wb: wb.add_lora(["depthwise", "fc"], rank=2)),
    "pruned": ("mixed", lambda wb: [wb.prune(["fc", "conv"], 0.5), wb.add_lora(["fc", "table"], rank=2)]),
    "tuned, then frozen": ("llama", lambda wb: [tune(wb.model.model.layers[0]), wb.add_lora("*.q_proj", rank=2)]),
    "tied, in full": ("tied", lambda wb: wb.add_lora("*.q_proj", rank=2, also_train="lm_head")),
    "experts": ("mixtral", lambda wb: wb.add_lora(rank=2, dropout=0.1)),
    "transposed experts": ("gpt_oss", lambda wb: wb.add_lora(rank=2, also_train="*.down_proj_bias")),
}


@pytest.mark.parametrize("case", OURS)
def test_our_adapter_gives_our_output_in_peft_and_here(case, tmp_path):
    name, prepare = OURS[case]
    wb = Workbench(built(name), TOKENS)
    prepare(wb)
    tune(wb.model)
    wb.save_adapter(tmp_path)
    same(output(loaded_by_peft(built(name), tmp_path)), output(wb.model))
    again = Workbench(built(name), TOKENS)
    again.load_adapter(tmp_path)
    same(output(again.model), output(wb.model))


def test_a_loaded_base_stays_out_of_the_adapter_and_a_new_head_goes_in(tmp_path):
    wb = Workbench(built("mixed"), TOKENS)
    wb.load(Mixed().state_dict())
    base = copy.deepcopy(wb.model)
    wb.replace_head(5)
    wb.add_lora("conv", rank=2)
    tune(wb.model)
    wb.save_adapter(tmp_path)
    saved = {name.split(".")[2] for name in workbench.open_checkpoint(tmp_path)}
    assert saved <= {"conv", "head", "norm"}
    again = Workbench(base, TOKENS)
    with pytest.raises(WorkbenchError, match=r"'head.\w+' of shape \[5.*replace_head"):
        again.load_adapter(tmp_path)
    again.replace_head(5)
    again.load_adapter(tmp_path)
    same(output(base), output(wb.model))


def test_a_four_bit_model_takes_an_adapter_and_saves_only_the_factors(tmp_path):
    pytest.importorskip("bitsandbytes")
    built("llama").save_pretrained(tmp_path / "base")
    saved_by_peft("llama", tmp_path / "theirs", target_modules="all-linear")
    options = {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")}
    ours, theirs = (transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base", **options) for _ in range(2))
    wb = Workbench(ours)
    wb.load_adapter(tmp_path / "theirs")
    same(output(ours), output(loaded_by_peft(theirs, tmp_path / "theirs")))
    wb.save_adapter(tmp_path / "ours")
    assert set(workbench.open_checkpoint(tmp_path / "ours")) == set(workbench.open_checkpoint(tmp_path / "theirs"))


def test_names_may_have_more_or_less_of_a_prefix(tmp_path):
    wanted = saved_by_peft("llama", tmp_path, target_modules=["q_proj"])
    for part in (lambda model: model.model, lambda model: nn.ModuleDict({"net": model})):
        model = built("llama")
        workbench.surgery.load_adapter(part(model), tmp_path)
        same(output(model), wanted)
    with pytest.raises(WorkbenchError, match=r"fits under each of 'a'.*'b'"):
        workbench.surgery.load_adapter(nn.ModuleDict({"a": built("llama"), "b": built("llama")}), tmp_path)


@pytest.mark.parametrize("case", ["patterns", "Conv1D", "convs"])
def test_an_adapter_merges_into_a_checkpoint_as_peft_merges_it(case, tmp_path):
    name, options = CASES[case]
    saved_by_peft(name, tmp_path, **options)
    merged = with_adapter(weights_of(read_checkpoint(built(name).state_dict())), read_adapter(tmp_path))
    wanted = loaded_by_peft(built(name), tmp_path).merge_and_unload().state_dict()
    same({key: tensor.values() for key, tensor in merged.items()}, dict(wanted))


@pytest.fixture
def folder(tmp_path):
    saved_by_peft("mixed", tmp_path, target_modules=["conv", "fc"])
    return tmp_path


def refused(folder, message, model=None):
    wb = Workbench(model or built("mixed"))
    before = snapshot(wb.model)
    with pytest.raises(WorkbenchError, match=message):
        wb.load_adapter(folder)
    assert snapshot(wb.model) == before


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type 'IA3'"),
        ({"use_dora": True}, "use_dora=True: DoRA"),
        ({"lora_bias": True}, "lora_bias"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4"),
        ({"layer_replication": [[0, 1]]}, "layer_replication"),
        ({"next_years_variant": 0}, "next_years_variant=0: a field unknown"),
        ({"r": 3}, "rank that its config gives, 3"),
        ({"lora_alpha": "16"}, "lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, "no regular expression"),
    ],
)
def test_a_variant_or_a_bad_field_is_refused_by_name(folder, fields, message):
    config = folder / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | fields))
    refused(folder, message)


def test_what_does_not_fit_is_refused_and_nothing_changes(folder):
    refused(folder, "which the model lacks", mlp())
    wider = built("mixed")
    wider.fc = nn.Linear(8, 9)
    refused(folder, r"shape \[8, 8\] for 'fc.weight', which is \[9, 8\]", wider)
    adapted = built("mixed")
    workbench.surgery.load_adapter(adapted, folder)
    refused(folder, "has LoRA already", adapted)
    tensors = safetensors.torch.load_file(folder / "adapter_model.safetensors")
    tensors["base_model.model.fc.lora_B.weight"][0, 0] = torch.nan
    safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors")
    refused(folder, "NaN .* 'fc.weight'")
    (folder / "adapter_config.json").unlink()
    refused(folder, "no adapter_config.json")


def test_only_our_own_adapter_is_replaced(folder):
    wb = Workbench(mlp(), rows())
    with pytest.raises(WorkbenchError, match="add_lora"):
        wb.save_adapter(folder / "new")
    wb.add_lora(rank=2)
    with pytest.raises(WorkbenchError, match="overwrite=True"):
        wb.save_adapter(folder)
    wb.save_adapter(folder, overwrite=True)
    wb.save_adapter(folder)
    wb.save(folder / "model")
    with pytest.raises(WorkbenchError, match="holds a model"):
        wb.save_adapter(folder / "model")


@pytest.mark.parametrize("name", ["mixed", "gpt2", "tied", "mixtral", "gpt_oss"])
def test_extraction_at_full_rank_is_the_tuned_model_in_peft_and_here(name, tmp_path):
    base, tuned = built(name), built(name)
    tune(tuned)
    sources = [base, tuned]
    if name != "mixed":
        sources = [tmp_path / "base", tmp_path / "tuned"]
        base.save_pretrained(sources[0])
        tuned.save_pretrained(sources[1])
    found = workbench.extract_lora(*sources, tmp_path / "adapter", rank=64)
    assert found.kept == pytest.approx(1, abs=1e-5)
    same(output(loaded_by_peft(built(name), tmp_path / "adapter")), output(tuned))
    Workbench(base, TOKENS).load_adapter(tmp_path / "adapter")
    same(output(base), output(tuned))


def test_state_dicts_that_do_not_tell_the_layers_still_load_rightly(tmp_path):
    for name in ("gpt2", "mixed"):
        base, tuned = built(name), built(name)
        tune(tuned)
        workbench.extract_lora(base.state_dict(), tuned.state_dict(), tmp_path, rank=64)
        workbench.surgery.load_adapter(base, tmp_path)
        same(output(base), output(tuned))


@pytest.mark.parametrize("width", [40, 300])  # the exact SVD, and the randomized one
def test_the_share_that_is_shown_is_what_the_adapter_keeps(width, tmp_path):
    base = nn.Sequential(nn.Linear(width, width + 9), nn.Linear(width + 9, width))
    tuned = copy.deepcopy(base)
    changes = [torch.randn(layer.weight.shape) * 0.8 ** torch.arange(layer.in_features) for layer in base]
    for layer, change in zip(tuned, changes, strict=True):
        layer.weight.data += change
    state = torch.get_rng_state()
    assert "Would write" in repr(workbench.extract_lora(base, tuned, tmp_path / "a", rank=4, dry_run=True))
    assert not (tmp_path / "a").exists()
    found = workbench.extract_lora(base, tuned, tmp_path / "a", rank=4)
    assert torch.equal(state, torch.get_rng_state())
    best = sum(torch.linalg.svdvals(change).square().cumsum(0)[:32] for change in changes)
    total = sum(change.square().sum() for change in changes)
    assert found.curve["kept"][:32].tolist() == pytest.approx((best / total).tolist(), abs=1e-4)
    merged = loaded_by_peft(base, tmp_path / "a").merge_and_unload()
    lost = sum((a.weight - b.weight).detach().square().sum() for a, b in zip(merged, tuned, strict=True))
    assert found.kept == pytest.approx(float(1 - lost / total), abs=1e-4)
    assert list(found.table().index) == ["0.weight", "1.weight"]
    assert found.plot().axes[0].lines[-1].get_ydata() == pytest.approx([found.kept])


def test_extraction_refuses_nan_and_no_change_and_writes_nothing(tmp_path):
    base, tuned = mlp(), mlp()
    with pytest.raises(WorkbenchError, match="They are the same"):
        workbench.extract_lora(base, tuned, tmp_path / "a")
    tuned[0].weight.data[0, 0] = torch.nan
    with pytest.raises(WorkbenchError, match=r"'0.weight' .* NaN"):
        workbench.extract_lora(base, tuned, tmp_path / "a")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("then", ["train", "merge", "transplant", "load and undo"])
def test_an_adapter_brings_what_changed_after_the_base_was_loaded(then, tmp_path):
    base, other, wb = Mixed().eval(), Mixed(), Workbench(built("mixed"), TOKENS)
    wb.load(base.state_dict())
    if then == "train":
        tune(wb.model.fc)
    elif then == "merge":
        wb.merge([wb.model, other])
    elif then == "transplant":
        wb.load(other, target="fc")
    else:
        wb.load(other)
        wb.undo()
    wb.add_lora("conv", rank=2)
    tune(wb.model)
    assert ("fc.weight" in wb.save_adapter(tmp_path).changed) == (then != "load and undo")
    workbench.surgery.load_adapter(base, tmp_path)
    same(output(base), output(wb.model))


def test_a_head_that_from_pretrained_drew_at_random_trains_beside_lora(tmp_path):
    kind = transformers.LlamaForSequenceClassification
    for name, is_new in (("llama", True), ("classifier", False)):
        built(name).save_pretrained(tmp_path / name)
        wb = Workbench(kind.from_pretrained(tmp_path / name))
        wb.add_lora(rank=2)
        assert wb.model.score.weight.requires_grad == is_new
    wb.undo()
    wb.prune(amount=0.5)
    wb.add_lora(rank=2)
    assert not wb.model.score.weight.requires_grad
