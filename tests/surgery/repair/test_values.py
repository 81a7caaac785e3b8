"""Refitting the value weights of the heads that remain."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import workbench
from tests.calibrated_models import assert_state, calibrated, correlated, error, state, transformer
from workbench.analysis.calibration.attention_calls import AttentionRecorder
from workbench.analysis.calibration.attentions import find_attentions
from workbench.analysis.calibration.moments import Moments
from workbench.analysis.calibration.products import MatmulLayout
from workbench.analysis.calibration.use_tracing import trace_weight_uses
from workbench.analysis.measure.calibration_data import require_calibration
from workbench.analysis.solvers.heads import fitted_head
from workbench.model.running.snapshot import Snapshot
from workbench.surgery.repair import refitting

WIDTH, SIZE = 24, 4


class Attention(nn.Module):
    """Each head's query, key and value lie side by side in one weight."""

    def __init__(self, fused=True, bias=True):
        super().__init__()
        self.qkv, self.out, self.fused = nn.Linear(WIDTH, 3 * WIDTH, bias), nn.Linear(WIDTH, WIDTH, bias), fused

    def mix(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v) if self.fused else (q @ k.mT / 2).softmax(-1) @ v

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (-1, 3, SIZE)).permute(3, 0, 2, 1, 4)
        return self.out(self.mix(q, k, v).transpose(1, 2).flatten(2))


class ValuesAsKeys(Attention):
    def mix(self, q, k, v):
        return super().mix(q, k + v, v)


class Summing(Attention):
    def mix(self, q, k, v):
        return (q @ k.mT).relu() @ v


class HeadsInBatch(Attention):
    def mix(self, q, k, v):
        return torch.bmm((q @ k.mT / 2).softmax(-1).flatten(0, 1), v.flatten(0, 1)).view_as(q)


class Einsum(Attention):
    def mix(self, q, k, v):
        shares = (q @ k.mT / 2).softmax(-1)
        return torch.einsum("b k h d, b h q k -> b q h d", v.transpose(1, 2), shares).transpose(1, 2)


class Builtin(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, WIDTH // SIZE, batch_first=batch_first)

    def forward(self, x):
        x = x if self.attention.batch_first else x.transpose(0, 1)
        return self.attention(x, x, x, need_weights=self.attention.batch_first)[0]


def sequences(count, length=6):
    return correlated(count * length, WIDTH).view(count, length, WIDTH) / 2


def moments_of(x, y):
    moments = Moments(MatmulLayout((y.shape[1], x.shape[1]), 1), x, gram=True, targets=True)
    moments.add(slice(None), x[None], y[None], None)
    moments.finish("head", distributed=False)
    return moments


def test_a_head_is_as_good_as_a_long_descent_finds():
    x, weights = torch.randn(20_000, 10).double(), torch.randn(7, 7).double()
    y = x @ torch.randn(10, 7).double()
    values, reader = torch.randn(3, 10).double() / 3, torch.randn(7, 3).double() / 3

    def damage(values, reader):
        return ((y - x @ values.T @ reader.T) @ weights.T).square().mean()

    ours = damage(*fitted_head(moments_of(x, y), values, reader, lambda rows: weights @ rows))
    optimizer = torch.optim.LBFGS([values.requires_grad_(), reader.requires_grad_()], max_iter=200)

    def step():
        optimizer.zero_grad()
        (loss := damage(values, reader)).backward()
        return loss

    optimizer.step(step)
    assert float(ours) == pytest.approx(damage(values, reader).item(), rel=0.02)


def test_a_head_that_is_already_right_keeps_its_very_weights():
    x, values, reader = correlated(500, 10).double(), torch.randn(3, 10).double(), torch.randn(7, 3).double()
    found = fitted_head(moments_of(x, x @ values.T @ reader.T), values, reader, lambda rows: rows)
    torch.testing.assert_close(found, (values, reader), rtol=1e-5, atol=1e-5)


def slimmed(model, batches, monkeypatch=None):
    wb = calibrated(model, batches)
    if monkeypatch:
        monkeypatch.setattr(refitting, "attentions_to_fit", lambda *_: [])
    wb.slim(amount=0.5, only="heads")
    return wb


@pytest.mark.parametrize(
    ("make", "dtype"),
    [
        (Attention, torch.float32),
        (Attention, torch.bfloat16),
        (lambda: Attention(fused=False), torch.float64),
        (lambda: Attention(bias=False), torch.float32),
        (lambda: Builtin(batch_first=True), torch.float32),
        (lambda: Builtin(batch_first=False), torch.float32),
        (HeadsInBatch, torch.float32),
        (Einsum, torch.float32),
    ],
    ids=["fused", "bfloat16", "by hand", "no bias", "PyTorch's", "sequence first", "bmm", "einsum"],
)
def test_fitting_the_values_lowers_the_error_on_new_data(make, dtype, monkeypatch):
    model, held = make().to(dtype).eval(), [sequences(200).to(dtype)]
    batches = list(sequences(906).to(dtype).split(300))  # the last has as many samples as positions
    wb, plain = slimmed(model, batches), slimmed(model, batches, monkeypatch)
    assert error(wb.model, model, held) < 0.95 * error(plain.model, model, held)
    wb.undo()
    assert_state(wb.model, state(model))


@pytest.mark.parametrize(
    ("equation", "is_attention"),
    [
        ("bhqs,bhsc->bhqc", True),
        ("b h q s, b s h c -> b q h c", True),
        ("sbhc,bhsq->qbhc", True),
        ("...qs,...sc->...qc", True),
        ("bhqs,bsc->bhqc", False),
        ("bhqs,bhqc->bhqc", False),
        ("bhqq,bhqc->bhqc", False),
        ("bhqs,bhsc->bhc", False),
        ("bhqs,bhsc", False),
        ("bhqs,bhqs->", False),
    ],
)
def test_an_einsum_is_repeated_for_each_head_if_it_is_a_product_of_matrices(equation, is_attention):
    sizes = dict(zip("bhqsc", range(2, 7), strict=True))
    terms = equation.replace(" ", "").replace("...", "bh").split("->")[0].split(",")
    with AttentionRecorder() as recorder:
        torch.einsum(equation, *(torch.randn([sizes[axis] for axis in term]) for term in terms))
    assert (recorder.last is not None) == is_attention
    if attention_call := recorder.last:
        assert attention_call.result_bhqc.shape == (2, 3, 4, 6)
        torch.testing.assert_close(
            attention_call.of(1, attention_call.values_bhsc[:, 1]), attention_call.result_bhqc[:, 1]
        )


@pytest.mark.parametrize(("samples", "said"), [(900, True), (WIDTH - 1, False)])
def test_the_report_says_whether_values_were_fitted(samples, said):
    wb = calibrated(nn.Sequential(Attention(), Attention()).eval(), [sequences(samples)])
    assert ("with the value projections of 2 attention layers" in wb.slim(amount=0.5, only="heads").summary) == said


def test_later_layers_are_fitted_to_the_new_values(monkeypatch):
    model, batches, held = nn.Sequential(Attention(), Attention()).eval(), [sequences(900)], [sequences(200)]
    wb, plain = slimmed(model, batches), slimmed(model, batches, monkeypatch)
    assert error(wb.model, model, held) < error(plain.model, model, held)


@pytest.mark.parametrize(("make", "samples"), [(ValuesAsKeys, 900), (Summing, 900), (Attention, WIDTH - 1)])
def test_values_are_left_if_they_are_read_elsewhere_or_not_averaged_or_the_samples_are_few(make, samples, monkeypatch):
    model, batches = make().eval(), [sequences(samples)]
    assert_state(slimmed(model, batches).model, state(slimmed(model, batches, monkeypatch).model))


def test_values_are_fitted_when_the_width_is_cut_too(monkeypatch):
    model, batches = transformer()
    fitted, plain = calibrated(model, batches), calibrated(model, batches)
    fitted.slim(amount=0.25, inexact=True)
    monkeypatch.setattr(refitting, "attentions_to_fit", lambda *_: [])
    plain.slim(amount=0.25, inexact=True)
    assert fitted.model[0].out_features == 12
    assert error(fitted.model, model, batches) < error(plain.model, model, batches)


@pytest.mark.parametrize("flaw", ["constant data", "zero data", "one position", "dead values", "dead output"])
@torch.no_grad()
def test_singular_statistics_leave_a_sound_model(flaw):
    model, x = nn.Sequential(Attention(), Attention()).eval(), sequences(100)
    x = {"constant data": torch.ones_like(x), "zero data": 0 * x, "one position": x[:, :1]}.get(flaw, x)
    if flaw.startswith("dead"):
        (model[0].qkv if flaw == "dead values" else model[0].out).weight.zero_()
    assert error(slimmed(model, [x]).model, model, [x]) < (0.5 if flaw == "one position" else 0.01)


def test_pruned_value_weights_stay_zero():
    wb = calibrated(Attention().eval(), [sequences(900)])
    wb.prune("qkv", pattern="2:4")
    wb.slim(amount=0.5, only="heads")
    assert ((wb.model.qkv.weight.view(-1, 4) == 0).sum(1) == 2).all()


SIZES = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2, "intermediate_size": 16, "vocab_size": 50}


def language_model(kind, **options):
    config = transformers.AutoConfig.for_model(kind, **SIZES | options)
    return transformers.AutoModel.from_config(config).eval()


@pytest.mark.parametrize("kernel", ["sdpa", "eager"])
@pytest.mark.parametrize(
    ("kind", "options", "values"),
    [
        ("bert", {}, [*range(32)]),
        ("gpt2", {}, [*range(64, 96)]),
        ("gpt_neox", {}, [24 * head + 16 + channel for head in range(4) for channel in range(8)]),
        ("llama", {}, [*range(32)]),
        ("llama", {"num_key_value_heads": 2}, None),
    ],
)
def test_the_value_rows_are_found_in_real_architectures(kind, options, values, kernel):
    model, batch = language_model(kind, **options), {"input_ids": torch.randint(50, (3, 7))}
    model.set_attn_implementation(kernel)
    calibration = require_calibration(calibrated(model, [batch])._editor.context, "")
    weights = {name: weight for name, weight in model.named_parameters() if weight.ndim == 2}
    found = find_attentions(
        model, trace_weight_uses(Snapshot(model), weights, calibration).uses, calibration.batches[0]
    )
    assert [each.rows_hc.flatten().tolist() for each in found] == ([values] * 2 if values else [])


def test_values_are_fitted_in_deberta_which_folds_the_heads_into_the_batch():
    batch = {"input_ids": torch.randint(50, (64, 7))}
    report = calibrated(language_model("deberta-v2"), [batch]).slim(amount=0.5, only="heads")
    assert "with the value projections of 2 attention layers" in report.summary


def test_padding_does_not_affect_the_fit():
    model, ids = language_model("bert"), torch.randint(50, (200, 7))
    mask = (torch.arange(7) < torch.randint(3, 8, (200, 1))).long()

    def repaired(filler):
        batch = {"input_ids": ids.where(mask > 0, filler), "attention_mask": mask}
        wb = workbench.Workbench(copy.deepcopy(model), batch)
        wb.calibrate([batch])
        assert "with the value projections" in wb.slim(amount=0.5, only="heads").summary
        with torch.no_grad():
            return wb.model(ids[:5]).last_hidden_state

    torch.testing.assert_close(repaired(0), repaired(9), rtol=1e-3, atol=1e-3)
