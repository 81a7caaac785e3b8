"""The padding of an encoder-decoder's targets, which seldom comes with a mask."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers

from workbench import Workbench


@pytest.mark.parametrize(("key", "filler"), [("labels", -100), ("labels", 0), ("decoder_input_ids", 0)])
@pytest.mark.parametrize("length", [5, 7])  # the second is also the encoder's, whose mask must not serve for both
def test_padded_targets_do_not_count_in_distillation_or_drift(key, filler, length):
    torch.manual_seed(0)
    sizes = {"vocab_size": 20, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0)).eval()
    source, targets, real = torch.randint(2, 20, (2, 7)), torch.randint(2, 20, (2, length)), torch.tensor([[5], [2]])
    is_real = torch.arange(length) < real
    targets[:, 0] = 0 if key == "decoder_input_ids" else targets[:, 0]  # T5 starts with the token that pads
    mask = (torch.arange(7) < torch.tensor([[3], [7]])).long()
    batch = {"input_ids": source, "attention_mask": mask, key: targets.where(is_real, filler)}
    original, wb = copy.deepcopy(model), Workbench(model, batch)
    wb.prune(amount=0.5)
    with torch.no_grad():
        ours, theirs = (each(**batch).logits[is_real].softmax(1) for each in (model, original))
    expected = F.kl_div(ours.log(), theirs, reduction="batchmean")
    assert wb.distill([batch, batch], dry_run=True).loss[0] == pytest.approx(float(expected), rel=1e-4)
    assert wb.drift() == pytest.approx(float((ours - theirs).abs().sum(1).mean() / 2), rel=1e-4)
