"""Packed folders, as plain transformers reads them."""

import json
import re
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests import mixtures
from tests.table.rows import ROWS
from workbench import Workbench, WorkbenchError
from workbench.model.state.grid import Scheme
from workbench.saving.pretrained.packing import format as packed_format
from workbench.saving.pretrained.packing.regridding import padded, unified


@pytest.fixture(autouse=True)
def _without_timing(monkeypatch):
    monkeypatch.setattr("workbench.saving.pretrained.figures.time_beside", lambda *arguments: (1.0, 1.0))


def bench(name="Llama", dtype=torch.float32):
    model = ROWS[name].model()
    for parameter in model.parameters():  # as from_pretrained does, which leaves the rotary frequencies in float32
        parameter.data = parameter.data.to(dtype)
    return Workbench(model, ROWS[name].inputs())


def handed_off(wb, folder, name="Llama"):
    """The report, the tensors in the file and the format's config, once other inputs have given the same logits."""
    report, inputs = wb.save_pretrained(folder), ROWS[name].inputs(7)
    with torch.no_grad():
        actual, expected = type(wb.model).from_pretrained(folder)(**inputs).logits, wb.model(**inputs).logits
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    return str(report), load_file(folder / "model.safetensors"), config


def test_every_width_and_layout_in_one_folder_takes_only_its_bits(tmp_path):
    wb = bench(dtype=torch.bfloat16)
    wb.prune("model.layers.0", pattern="2:4")
    names = [name for name, each in wb.model.model.layers.named_modules() if isinstance(each, torch.nn.Linear)]
    bits = {f"model.layers.{name}": 2 + number % 7 for number, name in enumerate(names[:-1])} | {"lm_head": 8}
    for number, (name, count) in enumerate(bits.items()):
        wb.quantize(name, count, group_size=(None, 8, 16)[number % 3], symmetric=bool(number % 2))
    report, tensors, _ = handed_off(wb, tmp_path)
    for name, count in bits.items():
        outputs, inputs = wb.model.get_submodule(name).weight.shape
        assert tensors[f"{name}.weight_packed"].nbytes == outputs * 4 * -(-inputs * count // 32)
        assert f"{name}.weight" not in tensors
    assert tensors[f"model.layers.{names[-1]}.weight"].dtype == torch.bfloat16
    assert "vLLM will not read it" in report
    assert "dequantize=True" in report


def test_int8_activations_are_in_the_form_that_vllm_runs(tmp_path):
    wb = bench()
    wb.quantize(bits=8, activations=True)
    report, tensors, config = handed_off(wb, tmp_path)
    [group] = config["config_groups"].values()
    assert (config["format"], config["ignore"]) == ("int-quantized", ["lm_head"])
    assert (group["input_activations"]["strategy"], group["input_activations"]["dynamic"]) == ("token", True)
    assert tensors["model.layers.0.mlp.up_proj.weight"].dtype == torch.int8
    assert "vLLM" not in report
    assert re.search(r"Parameters: (.+) → \1\.", report)  # scales do not count


def test_another_head_finds_the_packed_layers(tmp_path):
    wb = bench()
    wb.quantize(bits=4, group_size=16)
    wb.save_pretrained(tmp_path)
    base, ids = transformers.AutoModel.from_pretrained(tmp_path), mixtures.tokens()
    assert torch.equal(base(ids).last_hidden_state, wb.model.model(ids).last_hidden_state)
    assert "compressed-tensors" in (tmp_path / "README.md").read_text()


def test_experts_go_under_the_names_of_the_hub_by_one_scheme(tmp_path):
    wb = bench("Mixtral")
    wb.quantize("model.layers.0", 3, group_size=16, symmetric=False)
    wb.quantize("model.layers.1", 4, group_size=8)
    report, tensors, config = handed_off(wb, tmp_path, "Mixtral")
    expert = "model.layers.0.block_sparse_moe.experts.3.w1"
    assert tensors[f"{expert}.weight_packed"].nbytes == 48 * 32 // 2
    assert any(re.match(each.removeprefix("re:"), expert) for each in config["config_groups"]["group_0"]["targets"])
    assert "exactly in 4 bits" in report


def test_experts_that_were_left_as_floats_still_load(tmp_path):
    wb = bench("Mixtral")
    wb.quantize("*.self_attn", 4)
    handed_off(wb, tmp_path, "Mixtral")


@pytest.mark.parametrize("name", ["T5", "Whisper"])
def test_a_model_that_reads_its_weights_before_its_first_call_can_generate(tmp_path, name):
    wb = bench(name)
    wb.quantize(bits={"": 4, "*.decoder" if name == "Whisper" else "decoder": 3})
    wb.save_pretrained(tmp_path)
    inputs = {key: value for key, value in ROWS[name].inputs(7).items() if "decoder" not in key}
    loaded = type(wb.model).from_pretrained(tmp_path)
    assert torch.equal(loaded.generate(**inputs, max_new_tokens=2), wb.model.generate(**inputs, max_new_tokens=2))
    assert any(key.endswith("weight_packed") for key in load_file(tmp_path / "model.safetensors"))


def test_a_tied_head_stays_floats_at_a_stated_cost(tmp_path):
    wb = bench("Gemma 3")
    wb.quantize(["model.layers", "lm_head"], 8)
    report, tensors, _ = handed_off(wb, tmp_path, "Gemma 3")
    assert tensors["model.embed_tokens.weight"].dtype == torch.float32
    assert "as exact floats, which takes 5.9 kB more: transformers cannot tie" in report  # 64 × (32 × 3 − 4) bytes


@pytest.mark.parametrize("activations", [False, True])
def test_uneven_widths_are_padded_and_still_packed(tmp_path, activations):
    wb = bench()
    wb.slim("model.layers.0.mlp", 1 / 3)
    wb.quantize(bits=4, group_size=16, activations=activations)
    report = wb.save_pretrained(tmp_path)
    assert report.padded
    assert "model.layers.0.mlp.down_proj.weight_packed" in load_file(tmp_path / "model.safetensors")
    assert report.error < (1e-2 if activations else 1e-6)


def test_a_weight_that_left_its_grid_is_kept_exactly(tmp_path):
    wb = bench()
    wb.quantize(bits=4)
    with torch.no_grad():
        wb.model.model.layers[0].mlp.down_proj.weight[0, 0] += 1e-3
    report, tensors, _ = handed_off(wb, tmp_path)
    assert "model.layers.0.mlp.down_proj.weight" in tensors
    assert "off their grid" in report


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("GPT-2", {"bits": 4}, "can pack none .*c_attn.* no Conv1D"),
        ("Whisper", {"activations": True}, "cannot hold the int8 activations of 'model.encoder.conv1.weight'"),
    ],
)
def test_what_the_format_cannot_hold_is_refused_by_name(tmp_path, name, options, message):
    wb = bench(name)
    wb.quantize(**options)
    with pytest.raises(WorkbenchError, match=message):
        wb.save_pretrained(tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_a_wrong_code_in_an_expert_that_the_inputs_never_reach_is_noticed(tmp_path, monkeypatch):
    wb = Workbench(mixtures.with_eight_experts("mixtral"), mixtures.tokens()[:1, :1])
    wb.quantize(bits=4)
    compressed, calls = packed_format._compressed, iter(range(10**6))

    def faulty(scheme, codes, *others):
        return compressed(scheme, codes.roll(int(0 not in scheme.axes and next(calls) == 0), 1), *others)

    monkeypatch.setattr(packed_format, "_compressed", faulty)
    monkeypatch.setattr("workbench.saving.pretrained.packing.writing._ways", lambda model, grids: [(False, grids)])
    with pytest.raises(WorkbenchError, match=r"gate_up_proj' differ"):
        wb.save_pretrained(tmp_path / "model")


def test_a_missing_package_is_named(tmp_path, monkeypatch):
    wb = bench()
    wb.quantize()
    monkeypatch.setitem(sys.modules, "compressed_tensors", None)
    with pytest.raises(WorkbenchError, match=r"pip install 'model-surgery-workbench\[compressed-tensors\]'"):
        wb.save_pretrained(tmp_path / "model")


@pytest.mark.parametrize(("places", "width", "size"), [(range(16), 24, 8), (range(4, 20), 24, 6), (range(16), 20, 4)])
def test_a_padded_or_widened_grid_holds_the_same_values(places, width, size):
    weight = torch.randn(3, 16, generator=torch.Generator().manual_seed(0))
    grid, rows, columns = Scheme(3, 8).fit(weight), torch.tensor([0, 2, 3]), torch.tensor(places)
    wide = torch.zeros(5, width).index_put((rows[:, None], columns), grid.rounded(weight))
    moved = padded(grid, wide.shape, {0: rows, 1: columns})
    assert moved.scheme.group_size == size
    assert moved.holds(wide)
    assert unified({"a": moved, "b": Scheme(2, 2).fit(weight)}, symmetric=True)["a"].holds(wide)
