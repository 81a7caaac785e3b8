"""Synthetic text for a repair that has too little."""

import numpy as np
import pytest
import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM, MistralConfig, MistralForCausalLM

from tests.calibrated_models import assert_state, calibrated, mlp, state
from tests.models import gpt2
from workbench.analysis.calibration import augmentation
from workbench.analysis.measure.continuation import sample_continuations


def synthesized_by(edit, wb, given):
    """The report, and the rows of the given length that reach the model and are not among the given."""
    seen = []
    with wb.model.register_forward_pre_hook(lambda _, args: seen.extend(args)):
        report = edit()
    rows = {tuple(row) for ids in seen if ids.shape[1] == given.shape[1] for row in ids.tolist()}
    return report, rows - set(map(tuple, given.tolist()))


def is_augmented(report):
    return any("synthesized" in note for note in report.notes)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (mlp, {}),
        (lambda: (gpt2(), torch.randint(50, (64, 16)).split(16)), {}),
        (lambda: (gpt2(), [torch.randint(50, (8, 16))]), {"activation_budget": 1000}),
    ],
    ids=["no text", "enough text", "no room"],
)
def test_nothing_is_synthesized_where_it_has_no_place(make, options):
    model, batches = make()
    repaired, plain = (calibrated(model, batches, augment=augment, **options) for augment in (True, False))
    assert not is_augmented(repaired.slim(amount=0.5))
    plain.slim(amount=0.5)
    assert_state(repaired.model, state(plain.model))


def test_a_language_model_generates_its_own_text_repeatably_and_the_edit_is_undone():
    model, ids = gpt2(), torch.randint(50, (8, 16))
    first, second = calibrated(model, ids.split(4)), calibrated(model, ids.split(4))
    random_state = torch.get_rng_state()
    report, rows = synthesized_by(lambda: first.slim(amount=0.5, only="MLP units"), first, ids)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert any("sampled from the model" in note for note in report.notes)
    assert len(rows) == 8
    torch.manual_seed(99)
    second.slim(amount=0.5, only="MLP units")
    assert_state(second.model, state(first.model))
    first.undo()
    assert_state(first.model, state(model))


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_language_model_is_repaired_from_padded_rows_even_an_empty_one(side):
    ids, mask = torch.randint(50, (8, 16)), (torch.arange(16) < torch.tensor([16, 16, 15, 12, 12, 9, 1, 0])[:, None])
    mask = mask.flip(1) if side == "left" else mask
    wb = calibrated(gpt2(), [{"input_ids": ids, "attention_mask": mask.long()}])
    assert is_augmented(wb.slim(amount=0.5, only="MLP units"))
    assert all(parameter.isfinite().all() for parameter in wb.model.parameters())


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=50, num_hidden_layers=2, **sizes)).eval()


def mistral_with_a_window():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    return MistralForCausalLM(MistralConfig(vocab_size=50, num_hidden_layers=2, sliding_window=4, **sizes)).eval()


def confident(model):
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    model.lm_head.register_forward_hook(lambda _, args, scores: scores * 1e5)
    return model


def greedy(model, ids, length):
    while len(ids) < length:
        ids = torch.cat([ids, model(ids[None]).logits[0, -1:].argmax(1)])
    return ids


@pytest.mark.parametrize("start", [[], [1]])
def test_a_long_row_is_generated_as_separate_passages_each_after_the_bos_token(start, monkeypatch):
    monkeypatch.setattr(augmentation, "_TOKENS_PER_INPUT", 16)
    model, ids, start = confident(llama()), torch.randint(3, 50, (2, 120)), torch.tensor(start, dtype=torch.long)
    ids[:, 0] = start if len(start) else torch.tensor([3, 4])
    wb = calibrated(model, [ids])
    _, rows = synthesized_by(lambda: wb.slim(amount=0.5, only="MLP units"), wb, ids)
    for row in ids:
        first = greedy(model, row[:15], 60)
        second = greedy(model, torch.cat([start, row[60:75]]), len(start) + 60)[len(start) :]
        assert (*first.tolist(), *second.tolist()) in rows


@pytest.mark.parametrize("make", [gpt2, llama, mistral_with_a_window])
def test_a_confident_model_generates_what_its_own_greedy_search_does(make):
    model = confident(make())
    prompts, lengths = [torch.randint(1, 50, (size,)) for size in (1, 5, 3)], [9, 16, 4]
    written = sample_continuations(model, prompts, lengths, np.random.default_rng(0))
    for prompt, length, row in zip(prompts, lengths, written, strict=True):
        assert torch.equal(row, greedy(model, prompt, length))


def test_tokens_are_drawn_from_the_distribution_of_the_model():
    model, prompt = gpt2(), torch.tensor([7, 3])
    model.transformer.ln_f.weight.data *= 20
    model.generation_config.update(do_sample=True, temperature=0.2, top_k=2, min_p=0.5, suppress_tokens=[3, 7])
    rows = sample_continuations(model, [prompt] * 4000, [3] * 4000, np.random.default_rng(0))
    shares = torch.bincount(torch.stack(rows)[:, 2], minlength=50) / 4000
    torch.testing.assert_close(shares, model(prompt[None]).logits[0, -1].softmax(0), atol=0.03, rtol=0)


def test_sampling_is_seeded_and_leaves_the_generation_config_and_the_random_state_alone():
    model, prompts = gpt2(), [torch.tensor([7, 3]), torch.tensor([], dtype=torch.long)]
    model.generation_config.eos_token_id = list(range(50))  # which would end every row at once
    config, state = model.generation_config, torch.get_rng_state()
    first, again, other = (
        torch.stack(sample_continuations(model, prompts, [16, 16], np.random.default_rng(seed))) for seed in (0, 0, 1)
    )
    assert first.shape == (2, 16)
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert model.generation_config is config
    assert torch.equal(torch.get_rng_state(), state)


def test_a_language_model_that_cannot_generate_is_repaired_all_the_same_and_the_report_says_why():
    model = gpt2()
    model.prepare_inputs_for_generation = lambda *args, **kwargs: 1 / 0
    notes = calibrated(model, torch.randint(50, (8, 16)).split(4)).slim(amount=0.5, only="MLP units").notes
    assert any("generate() fails" in note for note in notes)
