"""A slimmed model comes back: through `restore`, through `from_pretrained`, and from its recorded result alone."""

import copy
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import workbench
from tests.analysis.channels import architectures, oracle
from tests.zoo import ZOO, call, outputs
from workbench import Workbench, WorkbenchError

RESTORE = """
import sys, torch, workbench
from pathlib import Path
from tests.zoo import ZOO, call, outputs

for folder in Path(sys.argv[1]).iterdir():
    model, inputs = ZOO[folder.name]()
    refuse = model.register_forward_pre_hook(lambda *_: sys.exit("restore ran the model"))
    workbench.restore(folder, model)
    refuse.remove()
    torch.save(outputs(call(model, inputs))[0], folder / "output.pt")
"""


def test_restore_in_a_new_process_without_running_the_model(tmp_path):
    expected = {}
    blocks = {"tv_vit": "encoder.layers.encoder_layer_1", "hf_gpt2": "transformer.h.1", "hf_phi3": "model.layers.0"}
    for name in ("tv_shufflenet_v2_x0_5", *blocks):
        model, inputs = ZOO[name]()
        wb = Workbench(model, inputs)
        wb.slim(amount=0.25)
        if name in blocks:
            wb.remove(blocks[name])
        wb.slim(amount=0.3, scope="global", inexact=True)
        wb.save(tmp_path / name)
        expected[name] = outputs(call(model, inputs))[0]
    subprocess.run([sys.executable, "-c", RESTORE, tmp_path], check=True, cwd=Path(__file__).parents[3])
    for name, output in expected.items():
        torch.testing.assert_close(torch.load(tmp_path / name / "output.pt"), output)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("hf_llama", {"amount": 0.5}),
        ("hf_llama", {"amount": 0.25, "inexact": True}),
        ("hf_qwen3", {"amount": 0.25}),
        ("hf_phi3", {"amount": 0.5}),
        ("hf_gpt2", {"amount": 0.25, "only": "MLP units"}),
        ("hf_bert", {"amount": 0.25, "inexact": True}),
        ("hf_t5", {"amount": 0.25}),
        ("hf_vit", {"amount": 0.25}),
        ("hf_clip", {"amount": 0.25, "only": "MLP units"}),
        ("transformers/dinov2", {"amount": 0.25, "only": "MLP units"}),
        ("transformers/swin", {"amount": 0.25, "only": "MLP units"}),
    ],
)
def test_plain_from_pretrained_loads_what_a_config_can_express(name, options, tmp_path):
    model, inputs = ZOO[name]() if name in ZOO else architectures.build(name)
    before, wb = oracle.state(model), Workbench(model, inputs)
    assert "plain from_pretrained loads this model" in str(wb.slim(**options))
    model.save_pretrained(tmp_path)
    assert oracle.distance(type(model).from_pretrained(tmp_path), model, oracle.other_inputs(inputs)) < 1e-6
    if name not in ZOO:
        wb.save(tmp_path / "ours")
        restored = workbench.restore(tmp_path / "ours", architectures.build(name)[0])
        assert restored.config.mlp_ratio == 3
    wb.undo()
    assert oracle.state(model)[:3] == before[:3]


def test_the_report_says_when_no_config_fits_and_when_one_does_again():
    model, inputs = ZOO["hf_llama"]()
    wb = Workbench(model, inputs)
    for _ in range(2):
        report = wb.slim("model.layers.0.mlp", 0.5)
    assert "one width for every block" in report.notes[0]
    assert "workbench.restore()" in report.notes[0]
    assert model.config.intermediate_size == 320
    assert wb.slim(["model.layers.1.mlp", "model.layers.2.mlp"], 0.75).result["from_pretrained"]
    assert model.config.intermediate_size == 80


def test_a_recorded_result_cuts_a_checkpoint_with_no_model():
    model, inputs = ZOO["hf_t5"]()
    tensors, config = copy.deepcopy(model.state_dict()), model.config.to_dict()
    wb = Workbench(model, inputs)
    results = [wb.remove("decoder.block.1").result, wb.slim(amount=0.25).result]
    removal, cut = json.loads(json.dumps(results))
    tensors = {name: value for name, value in tensors.items() if not name.startswith(f"{removal['removed'][0]}.")}
    for name, entry in cut["tensors"].items():
        for axis, number in enumerate(entry["kept"]):
            if number is not None:
                tensors[name] = tensors[name].index_select(axis, torch.tensor(cut["kept"][number]))
    twin = type(model)(type(model.config).from_dict(config | removal["config"][""] | cut["config"][""]))
    twin.load_state_dict(tensors)
    assert oracle.distance(twin.eval(), model, inputs) == 0


def test_a_tied_tensor_is_recorded_under_all_its_names():
    model, inputs = ZOO["hf_gpt2"]()
    result = Workbench(model, inputs).slim(amount=0.25, inexact=True).result
    assert result["tensors"]["transformer.wte.weight"]["also"] == ["lm_head.weight"]
    assert model.lm_head.weight is model.transformer.wte.weight


@pytest.mark.parametrize(
    "damage",
    [
        lambda result: result["kept"][0].append(10**6),
        lambda result: result["kept"][0].reverse(),
        lambda result: result.pop("tensors"),
        lambda result: result["sizes"].update({"": {"__class__": 1}}),
        lambda result: result["sizes"].update({"": {"training": 1}}),
        lambda result: result["config"].update({"": {"hidden_act": ["text"]}}),
    ],
)
def test_a_damaged_result_is_refused_and_the_model_is_untouched(damage, tmp_path):
    model, inputs = ZOO["hf_vit"]()
    fresh, wb = copy.deepcopy(model), Workbench(model, inputs)
    wb.slim(amount=0.25)
    damage(next(iter(wb.recipe)).result)  # before the save, so that the stamp agrees
    wb.save(tmp_path)
    before = oracle.state(fresh)
    with pytest.raises(WorkbenchError, match="recorded"):
        workbench.restore(tmp_path, fresh)
    assert oracle.state(fresh) == before


def test_check_warns_for_as_long_as_no_config_fits():
    wb = Workbench(*ZOO["hf_gpt2"]())
    wb.slim(amount=0.25, only="heads")
    assert "stale_config" in [finding.kind for finding in wb.check()]
    wb.undo()
    assert "stale_config" not in [finding.kind for finding in wb.check()]
