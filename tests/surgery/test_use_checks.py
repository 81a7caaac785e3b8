"""A change of structure is checked for what users do next, and the report lists only what ran."""

import pytest
import torch
from torch import nn

from tests.integrations.configs.models import TOKENS, decoder
from tests.zoo import ZOO
from workbench import Workbench, WorkbenchError, surgery
from workbench.model.running import backward

GENERATION = "generation with and without the KV cache"


class Auxiliary(nn.Module):
    def __init__(self, needs_targets=False):
        super().__init__()
        self.body, self.side, self.needs_targets = nn.Linear(4, 8), nn.Linear(8, 2), needs_targets

    def forward(self, x):
        assert not (self.training and self.needs_targets), "targets are missing"
        return self.side(self.body(x)) if self.training else self.body(x)


@pytest.mark.parametrize("together", [False, True])
def test_an_edit_that_breaks_only_training_is_rolled_back(together):
    wb = Workbench(Auxiliary().eval(), torch.ones(1, 4))
    with pytest.raises(WorkbenchError, match="breaks training mode"), wb.transaction() if together else torch.no_grad():
        wb.replace("body", nn.Linear(4, 6))
    assert wb.model.body.out_features == 8
    assert not wb.model.training


def test_what_failed_before_does_not_block_and_is_not_called_checked():
    wb = Workbench(Auxiliary(needs_targets=True), torch.ones(1, 4))
    report = wb.replace("body", nn.Linear(4, 6))
    assert wb.model.body.out_features == 6
    assert report.checked == ["a forward pass", "a backward pass"]
    assert "Not checked: training mode" in str(report)
    assert surgery.replace(Auxiliary(), "body", nn.Linear(4, 6)).checked == []


def test_a_layer_that_learns_as_it_runs_is_left_as_it_was():
    class Codebook(nn.Linear):
        def forward(self, x):
            if self.training:
                self.weight.data.mul_(0.9)
                self.bias.data = self.bias + 1
            return super().forward(x)

    model = nn.Sequential(Codebook(4, 4), nn.ReLU())
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert "training mode" in surgery.replace(model, "1", nn.GELU(), inputs=torch.ones(1, 4)).checked
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_loss_that_is_no_longer_finite_is_refused():
    wb = Workbench(decoder("llama"), {"input_ids": TOKENS, "labels": TOKENS})
    with pytest.raises(WorkbenchError, match=r"breaks the loss .*nan"):
        wb.replace("model.layers.0.mlp.act_fn", nn.Threshold(0, torch.nan))
    assert "the loss" in wb.remove("model.layers.0").checked


def test_a_layer_that_mixes_tokens_past_the_cache_is_refused():
    class RunningSum(nn.Module):
        def forward(self, x):
            return x.cumsum(1)

    wb = Workbench(decoder("llama"), TOKENS)
    with pytest.raises(WorkbenchError, match=f"breaks {GENERATION}.*logits differ"):
        wb.replace("model.norm", RunningSum())
    wb.model.generation_config.use_cache = False
    assert wb.replace("model.norm", RunningSum()).checked[-1] == "generation without the KV cache"


def test_an_embedding_that_outgrows_a_second_table_is_refused():
    model = decoder("gemma4_text", tie_word_embeddings=False)
    with pytest.raises(WorkbenchError, match=r"highest token id.*embed_tokens_per_layer"):
        Workbench(model, TOKENS).replace("model.embed_tokens", nn.Embedding(70, 32))


def test_the_checks_take_few_passes():
    model, calls = decoder("llama"), []
    wb = Workbench(model, TOKENS)
    model.model.norm.register_forward_hook(lambda module, args, output: calls.append(output.shape[:2].numel()))
    report = wb.replace("model.layers.0.mlp.act_fn", nn.GELU())
    assert report.checked == ["a forward pass", "training mode", "a backward pass", GENERATION]
    assert [tokens for tokens in calls if tokens < TOKENS.numel()] == [3, 4, 3, 1]


def test_an_encoder_decoder_is_checked_too():
    model, inputs = ZOO["hf_t5"]()
    checked = Workbench(model, inputs).resize_embedding(model.config.vocab_size + 2).checked
    assert checked[-2:] == ["the highest token id", GENERATION]


def test_a_model_that_was_broken_by_hand_can_be_mended_in_steps():
    wb = Workbench(nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))), torch.ones(1, 4))
    wb.model[1] = nn.Linear(6, 6)
    report = wb.replace("0", nn.Linear(4, 6))
    assert (report.checked, "failed before too" in str(report)) == ([], True)
    assert wb.replace("2", nn.Linear(6, 4)).checked == ["a forward pass", "training mode", "a backward pass"]


class Stepped(nn.Module):
    def forward(self, x):
        return torch.special.zeta(x.abs() + 2, 1)  # PyTorch has no derivative for it


@pytest.mark.parametrize(
    ("layer", "cause"), [(nn.Sigmoid(), "overwrites the output of Sigmoid"), (Stepped(), "not implemented")]
)
def test_an_edit_that_breaks_the_backward_pass_is_refused_unless_nothing_trains(layer, cause, monkeypatch):
    model = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.ReLU(inplace=True))
    wb, stepped = Workbench(model, torch.ones(2, 4)), []
    model[0].weight.register_post_accumulate_grad_hook(stepped.append)
    with pytest.raises(WorkbenchError, match=f"breaks a backward pass .*{cause}"):
        wb.replace("1", layer)
    assert "a backward pass" in wb.replace("1", nn.SiLU()).checked
    assert (model[0].weight.grad, stepped) == (None, [])
    monkeypatch.setattr(backward, "ACTIVATION_BUDGET", 40)
    assert "a backward pass" not in wb.replace("1", nn.GELU()).checked
    wb.freeze()
    wb.replace("1", layer)
    wb.unfreeze()
    with pytest.raises(RuntimeError):
        model(torch.ones(2, 4)).sum().backward()
