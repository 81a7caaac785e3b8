"""What calibration reads, and the statistics that it gives a layer."""

import copy
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import workbench
from tests.calibrated_models import assert_state, calibrated, inputs_of, mlp, residual, state
from tests.zoo import ZOO
from workbench.analysis.calibration.moments import Moments

LAYERS = {
    "linear": (lambda: nn.Linear(400, 6, bias=False), (3, 5, 400)),
    "strided": (lambda: nn.Conv2d(4, 6, (3, 2), stride=(2, 1), padding=(1, 0), bias=False), (3, 4, 7, 6)),
    "dilated": (lambda: nn.Conv1d(4, 6, 3, dilation=2, padding="same", bias=False), (3, 4, 9)),
    "grouped": (lambda: nn.Conv2d(4, 6, 3, groups=2, padding=1, padding_mode="reflect", bias=False), (3, 4, 5, 5)),
    "volume": (lambda: nn.Conv3d(2, 3, 2, bias=False), (2, 2, 4, 3, 5)),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2, bias=False), (3, 4, 4, 5)),
}


@pytest.mark.parametrize(("make", "shape"), LAYERS.values(), ids=LAYERS)
def test_the_gram_matrix_predicts_the_products_of_the_layers_real_outputs(make, shape, statistics):
    layer, batches = make().double(), [torch.randn(shape).double() + 1 for _ in range(2)]
    outputs = layer(torch.cat(batches)).detach()
    outputs = (outputs if isinstance(layer, nn.Linear) else outputs.movedim(1, -1)).flatten(0, -2)
    workbench.surgery.prune(layer, amount=0.5, method="spy", batches=batches)
    groups = statistics["weight"]
    for (weight, gram, norms), own in zip(groups, outputs.chunk(len(groups), 1), strict=True):
        torch.testing.assert_close(weight @ gram @ weight.T, own.T @ own / len(own))
        torch.testing.assert_close(norms.square(), gram.diagonal())


def test_each_layer_is_measured_behind_the_pruned_layers_before_it(statistics):
    model, batches = residual()
    wb = calibrated(model, batches)
    wb.prune(amount=0.5, method="spy")
    for name, [(_, gram, _)] in statistics.items():
        x = inputs_of(wb.model, wb.model.get_submodule(name.removesuffix(".weight")), batches)
        torch.testing.assert_close(gram, x.T @ x / len(x))
    assert len(statistics) == 9


class Encoder(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.table, self.batch_first = nn.Embedding(500, 16), batch_first
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=batch_first)

    def forward(self, input_ids, padding_mask):
        return self.layer(self.table(input_ids if self.batch_first else input_ids.T), None, padding_mask)


@pytest.mark.parametrize("kind", ["hf_bert", "hf_gpt2", "batch first", "sequence first"])
def test_padded_batches_give_the_statistics_of_the_bare_sentences(kind, statistics):
    model = ZOO[kind]()[0] if kind in ZOO else Encoder(kind == "batch first")
    ids, lengths = torch.randint(3, 500, (6, 6)), [6, 2, 3, 5, 1, 4]  # square, so that no shape gives the layout away
    real = torch.arange(6) < torch.tensor(lengths)[:, None]

    def batch(ids, real):
        return {"input_ids": ids} | ({"attention_mask": real.long()} if kind in ZOO else {"padding_mask": ~real})

    bare = [batch(ids[row, None, :length], real[row, None, :length]) for row, length in enumerate(lengths)]
    for batches in ([batch(ids, real)], bare):
        workbench.surgery.prune(copy.deepcopy(model), amount=0.01, method="spy", batches=batches)
    for found in statistics.values():
        for ours, theirs in zip(found[: len(found) // 2], found[len(found) // 2 :], strict=True):
            torch.testing.assert_close(ours[1], theirs[1], rtol=1e-3, atol=1e-3)
    assert len(statistics) >= 4


def test_a_loader_with_labels_reads_like_a_list():
    model, batches = mlp()
    loader = DataLoader(TensorDataset(torch.cat(batches), torch.zeros(512)), 128)
    results = []
    for given, options in ((batches, {}), (loader, {}), (({"x": b} for b in batches), {"unpack": lambda b: b["x"]})):
        wb = workbench.Workbench(copy.deepcopy(model), batches[0])
        assert "512 samples in 4 batches" in wb.calibrate(given, **options).summary
        wb.prune(amount=0.5, method="sparsegpt")
        results.append(state(wb.model))
        assert_state(wb.model, results[0])


def test_a_loader_with_labels_needs_no_example_inputs():
    model, batches = mlp()
    wb = workbench.Workbench(model)
    wb.calibrate(DataLoader(TensorDataset(torch.cat(batches), torch.zeros(512)), 128))
    assert wb.slim(amount=0.5).changed


def test_an_endless_stream_is_cut_off():
    model, batches = mlp()
    report = workbench.Workbench(model).calibrate(iter(lambda: batches[0][:100], None), max_samples=250)
    assert "300 samples" in report.summary


@pytest.mark.parametrize("method", ["wanda", "sparsegpt", "best", "slim"])
def test_the_statistics_of_one_layer_are_held_at_a_time(method, monkeypatch):
    alive, counts, make = weakref.WeakSet(), [], Moments.__init__

    def counting(self, *args, **options):
        alive.add(self)
        counts.append(len(alive))
        make(self, *args, **options)

    monkeypatch.setattr(Moments, "__init__", counting)
    wb = calibrated(*residual())
    wb.slim(amount=0.5) if method == "slim" else wb.prune(amount=0.5, method=method)
    assert len(counts) >= 8
    assert max(counts) == 1


def test_budgets_are_kept_and_the_report_says_what_they_cost():
    model, batches = mlp()
    wb = calibrated(model, batches, statistics_budget=4 * 4 * 32**2, activation_budget=400_000)
    report = wb.prune(amount=0.5, method="best")
    assert sum("'2.weight' was ranked by the size of its inputs alone" in note for note in report.notes) == 1
    assert not any("'4.weight'" in note for note in report.notes)
    assert any("Used 2 of 4 calibration batches" in note for note in report.notes)
    assert float((wb.model[2].weight == 0).float().mean()) == 0.5
