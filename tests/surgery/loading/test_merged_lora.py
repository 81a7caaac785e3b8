import pytest
import torch
from torch import nn

from tests.models import gpt2
from workbench import Workbench, WorkbenchError

TOKENS = torch.tensor([[1, 2, 3]])


def test_an_update_that_save_pretrained_merged_is_not_applied_twice(tmp_path):
    wb = Workbench(gpt2().eval(), TOKENS)
    wb.add_lora("*.c_attn", rank=2)
    for name, parameter in wb.model.named_parameters():
        if name.endswith("lora.B"):
            nn.init.normal_(parameter)
    wanted = wb.model(TOKENS).logits
    wb.model.save_pretrained(tmp_path)
    with pytest.raises(WorkbenchError, match="have their LoRA merged"):
        wb.load(tmp_path)
    wb.merge_lora()
    wb.load(tmp_path)
    torch.testing.assert_close(wb.model(TOKENS).logits, wanted, atol=1e-4, rtol=1e-4)
