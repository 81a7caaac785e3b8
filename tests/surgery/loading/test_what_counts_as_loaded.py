"""A tensor counts as loaded only if the model now holds its saved values."""

import copy
import warnings

import peft
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import workbench
from tests.surgery.loading.test_load import Net, Tied, assert_same, state
from tests.surgery.loading.test_transformers_layouts import TOKENS, decoder
from workbench import Workbench, WorkbenchError, load_pretrained


def refused(model, source, message, **options):
    before = state(model)
    with pytest.raises(WorkbenchError, match=message):
        Workbench(model).load(source, **options)
    assert_same(model, before)


def test_strict_follows_a_prefix_of_every_name_but_no_other_renaming():
    def model(name):
        return nn.ModuleDict({"stem": nn.Linear(2, 3), name: nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 5))})

    source = model("mu")
    refused(model("logvar"), source, r"rename=\{'mu': 'logvar'\}", strict=True)
    assert Workbench(model("mu")).load(source.state_dict(prefix="net."), strict=True).complete


@pytest.mark.parametrize("tie", ["parameter", "memory"])
def test_untied_weights_are_refused_by_a_tied_model_with_a_way_out_that_works(tie):
    model, saved = Tied(), {"embed.weight": torch.ones(5, 4), "out.weight": torch.zeros(5, 4)}
    if tie == "memory":
        model.out.weight = nn.Parameter(model.embed.weight)
    refused(model, saved, r"'out\.weight' is tied to 'embed\.weight'.*copy\.deepcopy\(layer\.weight\)")
    model.out.weight = copy.deepcopy(model.out.weight)
    Workbench(model).load(saved, strict=True)
    assert_same(model, saved)


@pytest.mark.parametrize("prefix", ["", "net."])
def test_a_dropped_tensor_is_not_overwritten_through_its_tie(prefix):
    model, source = (nn.ModuleDict({"lm": Tied(), "more": nn.Linear(2, 2)}) for _ in range(2))
    refused(model, source.state_dict(prefix=prefix), "would be overwritten", drop="*embed*")
    before = state(model.lm)
    Workbench(model).load(source.state_dict(prefix=prefix), drop=["*embed*", "*out*"])
    assert_same(model.lm, before)


def test_values_that_a_mask_keeps_out_do_not_count():
    wb, source = Workbench(Net()), Net(seed=1)
    wb.prune("head", amount=0.5)
    refused(wb.model, source, "masks still hold", strict=True)
    report = wb.load(source)
    assert (report.adapted, report.complete) == (["head.weight"], False)
    assert report.share == pytest.approx(1 - 30 / sum(each.numel() for each in source.parameters()))
    assert wb.load(state(wb.model), strict=True).complete


@pytest.mark.parametrize(("dtype", "value"), [(torch.half, 1e6), (torch.float8_e4m3fn, 500.0), (torch.int8, 300)])
def test_a_value_that_the_dtype_cannot_hold_is_refused(dtype, value):
    model = nn.Linear(1, 1)
    model.register_buffer("table", torch.zeros(2, dtype=dtype))
    saved = state(nn.Linear(1, 1)) | {"table": torch.tensor([1, value])}
    before = model.weight.clone()
    with pytest.raises(WorkbenchError, match=r"'table' has values that the model's \w+ cannot hold"):
        load_pretrained(model, saved)
    assert torch.equal(model.weight, before)


def stack():
    return nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(4)))


@pytest.mark.parametrize(
    ("edits", "origins"),
    [
        ([("remove", "0")], [1, 2, 3]),
        ([("remove", "1"), ("remove", "1")], [0, 3]),
        ([("remove", "3")], [0, 1, 2]),
        ([("duplicate", "1")], [0, 1, None, 2, 3]),
    ],
)
def test_each_block_gets_its_own_weights_after_blocks_have_moved(edits, origins):
    source, wb = stack(), Workbench(stack(), torch.ones(1, 4))
    for edit, target in edits:
        getattr(wb, edit)(target)
    later = {name: torch.randn_like(tensor) for name, tensor in wb.model.state_dict().items()}
    Workbench(wb.model).load(source.state_dict(prefix="net."))
    found = [
        next((n for n, block in enumerate(source) if torch.equal(block[0].weight, own[0].weight)), None)
        for own in wb.model
    ]
    assert found == origins
    assert wb.load(later).complete
    assert_same(wb.model, later)


def test_a_layer_that_insert_has_wrapped_gets_its_weights():
    source, wb = Net(seed=1), Workbench(Net(), torch.ones(1, 3, 8, 8))
    wb.insert(nn.ReLU(), after="stem")
    assert wb.load(source, strict=True).complete
    assert torch.equal(wb.model.stem.layer.weight, source.stem.weight)


def test_a_checkpoint_that_could_be_from_before_or_after_a_move_is_refused_until_that_is_undone():
    source, wb = stack(), Workbench(stack(), torch.ones(1, 4))
    wb.remove("0")
    wb.duplicate("2")
    refused(wb.model, source, "before or after")
    assert wb.load(source, match="exact", dry_run=True).complete
    wb.undo()
    wb.undo()
    wb.load(source)
    assert_same(wb.model, state(source))


def test_pretrained_weights_that_fill_little_of_the_model_are_refused():
    model, saved = Net(), state(Net(seed=1))
    before, little = state(model), {"stem.bias": saved["stem.bias"]}
    with pytest.raises(WorkbenchError, match=r"fills only 1\.\d% .* min_share=0"):
        load_pretrained(model, little)
    assert_same(model, before)
    assert load_pretrained(model, little, min_share=0).loaded == ["stem.bias"]
    assert load_pretrained(Net(classes=9000), saved).share < 0.02
    del saved["stem.bias"]
    with pytest.warns(UserWarning, match="stem.bias") as caught:
        load_pretrained(model, saved)
    assert caught[0].filename == __file__


def test_the_report_says_whether_the_weights_are_averaged():
    plain = {"model": state(Net(seed=1))}
    for saved, word in (plain, "plain"), (plain | {"model_ema": state(Net(seed=2))}, "averaged"):
        report = Workbench(Net()).load(saved, ema=True)
        assert (report.is_ema, f"the {word} weights" in report.summary) == (word == "averaged", True)


@pytest.mark.parametrize("form", ["state dict", "whole", "live"])
def test_a_dynamically_quantized_model_has_a_true_share(tmp_path, form):
    with warnings.catch_warnings(action="ignore"):
        source, model = (torch.ao.quantization.quantize_dynamic(stack(), {nn.Linear}) for _ in range(2))
        torch.save(source if form == "whole" else source.state_dict(), tmp_path / "w")
        report = Workbench(model).load(source if form == "live" else tmp_path / "w")
        assert torch.equal(model(torch.ones(1, 4)), source(torch.ones(1, 4)))
        assert (report.share, report.complete) == (1, True)
        assert 0.7 < Workbench(model).load(source.state_dict(), drop="0").share < 0.8


def test_float8_is_loaded_with_its_scale_and_packed_codes_are_listed_as_unreadable():
    model, weight = stack(), torch.randn(4, 4)
    saved = state(model) | {"0.0.weight": (weight * 64).to(torch.float8_e4m3fn)}
    saved["0.0.weight_scale_inv"] = torch.full((1, 1), 1 / 64)
    assert Workbench(model).load(saved, strict=True).complete
    assert_close(model[0][0].weight, weight, rtol=0.07, atol=1e-3)
    saved |= {"extra.qweight": torch.ones(2, 2, dtype=torch.int32), "extra.scales": torch.ones(1, 2)}
    report = Workbench(model).load(saved)
    assert (report.unreadable, report.complete) == (["extra.weight"], False)
    refused(model, saved, "Cannot read 'extra.weight'", strict=True)


def with_peft(seed, **settings):
    base = decoder("llama")
    torch.manual_seed(seed)
    settings = {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False} | settings
    tuned = peft.get_peft_model(base, peft.LoraConfig(**settings)).eval()
    for name, parameter in tuned.named_parameters():
        if "modules_to_save" in name:
            nn.init.normal_(parameter)
    return tuned


@pytest.mark.parametrize("alpha", [8, 2])
@pytest.mark.parametrize("library", ["ours", "peft"])
def test_a_peft_folder_loads_into_the_models_adapters_at_its_own_strength(tmp_path, library, alpha):
    tuned = with_peft(1, modules_to_save=["lm_head"])
    tuned.save_pretrained(tmp_path, save_embedding_layers=False)
    wb = Workbench(
        decoder("llama") if library == "ours" else with_peft(2, lora_alpha=alpha, modules_to_save=["lm_head"])
    )
    if library == "ours":
        wb.add_lora(["*.q_proj", "*.v_proj"], rank=4, alpha=alpha)
    assert not wb.load(tmp_path).unused
    assert_close(wb.model(TOKENS).logits, tuned(TOKENS).logits, rtol=1e-3, atol=1e-3)


def test_lora_factors_are_merged_or_refused_and_never_ignored(tmp_path):
    tuned, plain = with_peft(1, modules_to_save=["lm_head"]), decoder("llama", seed=3)
    tuned.save_pretrained(tmp_path, save_embedding_layers=False)
    refused(plain, tmp_path, "LoRA adapter")
    report = Workbench(plain).load(tuned.state_dict())
    assert (len(report.skipped), len(report.unreadable), report.complete) == (4, 4, False)
    assert "does not record its alpha" in repr(report)
    other_rank = Workbench(decoder("llama"))
    other_rank.add_lora(["*.q_proj", "*.v_proj"], rank=2)
    refused(other_rank.model, tmp_path, "the same rank")
    workbench.load_pretrained(plain, tuned, strict=True)
    assert_close(plain(TOKENS).logits, tuned(TOKENS).logits, rtol=1e-3, atol=1e-3)
