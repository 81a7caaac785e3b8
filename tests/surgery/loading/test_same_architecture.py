"""A model gets all that another of its kind saved, whichever way it comes."""

import copy

import peft
import pytest
import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

import workbench
from workbench import Workbench, WorkbenchError

INPUTS = torch.ones(1, 4)


class Int8(nn.Module):
    """As in bitsandbytes, the scales are in the state dict, and `load_state_dict` passes over them."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randint(-127, 128, (3, 4), dtype=torch.int8), requires_grad=False)
        self.scales = torch.rand(3)

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}SCB"] = self.scales

    def forward(self, x):
        return x @ self.weight.float().T * self.scales


class QuantState:
    def __init__(self, scale):
        self.scale = scale

    @classmethod
    def from_dict(cls, parts, device):
        return cls(float(parts["weight.packed"]))


class Packed(Int8):
    """As in its 4-bit layers, the state dict has only a copy."""

    def __init__(self):
        super().__init__()
        self.weight.quant_state = QuantState(float(torch.rand(())))

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        nn.Module._save_to_state_dict(self, destination, prefix, keep_vars)
        destination[f"{prefix}weight.packed"] = torch.tensor(self.weight.quant_state.scale)

    def forward(self, x):
        return x @ self.weight.float().T * self.weight.quant_state.scale


class Expanded(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("offset", torch.rand(1).expand(4))

    def forward(self, x):
        return x + self.offset


@pytest.mark.parametrize("layer", [Int8, Packed, Expanded])
def test_load_resume_and_restore_give_the_saved_output(layer, tmp_path):
    torch.manual_seed(0)
    source, loaded, resumed, restored = (nn.Sequential(layer()) for _ in range(4))
    before, wb = loaded(INPUTS), Workbench(loaded)
    assert wb.load(source.state_dict()).complete
    workbench.resume(workbench.save_checkpoint(tmp_path / "last.pth", source), resumed)
    Workbench(source).save(tmp_path / "saved")
    workbench.restore(tmp_path / "saved", restored)
    for model in (loaded, resumed, restored):
        assert torch.equal(model(INPUTS), source(INPUTS))
    wb.undo()
    assert torch.equal(loaded(INPUTS), before)


def test_scales_that_cannot_be_put_back_are_an_error(tmp_path):
    class Copying(Int8):
        def _save_to_state_dict(self, destination, prefix, keep_vars):
            super()._save_to_state_dict(destination, prefix, keep_vars)
            destination[f"{prefix}SCB"] = self.scales.clone()

    Workbench(Copying()).save(tmp_path)
    with pytest.raises(WorkbenchError, match="saves 'SCB', and does not load it"):
        workbench.restore(tmp_path, Copying())


@pytest.mark.parametrize(
    "config",
    [
        peft.IA3Config(),
        peft.LoraConfig(target_modules=["q_proj"], use_dora=True),
        peft.LoHaConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]),
    ],
)
def test_a_peft_folder_loads_into_a_model_with_the_same_adapter(config, tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "num_hidden_layers": 1}
    base, tokens = LlamaForCausalLM(LlamaConfig(vocab_size=20, **sizes)), torch.tensor([[3, 4, 5]])
    source, model = (peft.get_peft_model(copy.deepcopy(base), copy.deepcopy(config)).eval() for _ in range(2))
    for parameter in source.parameters():
        parameter.data += torch.rand_like(parameter) * parameter.requires_grad
    source.save_pretrained(tmp_path)
    assert not Workbench(model).load(tmp_path).unused
    assert torch.equal(model(tokens).logits, source(tokens).logits)
