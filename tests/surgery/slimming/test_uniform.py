"""With `uniform=True`, the model's own `save_pretrained` and `from_pretrained` bring it back."""

import pytest
import torch
import transformers

from tests.table.rows import ROWS
from workbench import Workbench, WorkbenchError
from workbench.analysis.measure import latency


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 24, "intermediate_size": 64, "num_hidden_layers": 3, "vocab_size": 64, "head_dim": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=6)).eval()
    model.model.layers[1].mlp.down_proj.weight.data[:, :40] *= 0.01  # so that an even cut is not the best
    return Workbench(model, ROWS["Llama"].inputs())


def comes_back(wb, folder):
    wb.model.save_pretrained(folder)
    loaded, inputs = type(wb.model).from_pretrained(folder), ROWS["Llama"].inputs(3)
    torch.testing.assert_close(loaded(**inputs).logits, wb.model(**inputs).logits)
    return loaded.config


def test_slim_takes_the_nearest_number_of_heads_that_the_config_accepts(tmp_path):
    wb = llama()
    wb.slim(amount=0.2, uniform=True)  # five heads would not divide the width
    config = comes_back(wb, tmp_path)
    assert (config.num_attention_heads, config.head_dim, config.intermediate_size) == (4, 4, 51)


def test_slim_evens_out_a_global_ranking(tmp_path):
    wb = llama()
    wb.slim(amount=0.25, scope="global", only="MLP units", uniform=True)
    assert comes_back(wb, tmp_path).intermediate_size == 48


def test_shrink_meets_its_budget_with_one_width(tmp_path, monkeypatch):
    monkeypatch.setattr(latency, "_SECONDS", 0)
    wb = llama()
    size = wb.model.num_parameters()
    wb.calibrate([ROWS["Llama"].inputs(seed) for seed in (1, 2)])
    wb.shrink(keep_params=0.55, points=0, uniform=True)
    comes_back(wb, tmp_path)
    assert 0.45 * size < wb.model.num_parameters() <= 0.55 * size


def test_shrink_leaves_a_width_that_can_be_quantized_in_groups(monkeypatch):
    monkeypatch.setattr(latency, "_SECONDS", 0)
    sizes = {"hidden_size": 64, "intermediate_size": 1024, "num_hidden_layers": 1, "vocab_size": 64}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=1)).eval()
    wb = Workbench(model, ROWS["Llama"].inputs())
    wb.calibrate([ROWS["Llama"].inputs(1)], augment=False)
    wb.shrink(keep_params=0.8, points=0, uniform=True)
    assert model.config.intermediate_size == 768  # 793 would just fit the budget
    wb.quantize(bits=4, group_size=64, method="round")


def test_heads_that_no_field_can_change_are_left_alone(tmp_path):
    wb = Workbench(ROWS["GPT-2"].model(), ROWS["GPT-2"].inputs())
    assert "transformer.h.0.attn" in wb.slim(amount=0.25, uniform=True).skipped
    assert comes_back(wb, tmp_path).n_inner == 96


def test_one_block_alone_is_refused_and_so_is_a_model_that_is_already_uneven():
    wb = llama()
    with pytest.raises(WorkbenchError, match="target them all"):
        wb.slim("model.layers.0.mlp", 0.5, uniform=True)
    wb.slim("model.layers.0.mlp", 0.5)
    with pytest.raises(WorkbenchError, match="an earlier edit"):
        wb.slim(amount=0.5, uniform=True)
