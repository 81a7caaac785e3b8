import copy

import pytest
import torch

import workbench
from tests.calibrated_models import assert_state, calibrated, cnn, error, residual, state
from tests.zoo import ZOO


def scored(make):
    model, batches = make()
    wb = calibrated(model, batches)
    wb.set_metric(lambda edited: error(edited, model, batches), name="error")
    return wb, model, batches


@pytest.mark.parametrize("make", [cnn, residual])
@pytest.mark.parametrize("options", [{"method": "magnitude"}, {"method": "sparsegpt"}, {"repair": False}])
def test_each_cell_is_what_the_real_edit_gives(make, options):
    wb, model, batches = scored(make)
    table = wb.sensitivity(amounts=[0.25, 0.75], **options)
    assert table.locked.isna().sum() >= 2
    for name in table.index[table.locked.isna()]:
        for amount in (0.25, 0.75):
            wb.prune(name, amount, **options) if "method" in options else wb.slim(amount={name: amount}, **options)
            assert table.loc[name, amount] == pytest.approx(error(wb.model, model, batches), rel=1e-3)
            wb.undo()


def test_with_repair_a_cell_is_near_what_the_real_edit_gives():
    wb, model, batches = scored(residual)
    table = wb.sensitivity("blocks.1", 0.5)
    wb.slim("blocks.1", 0.5)
    assert table.loc["blocks.1.up", 0.5] == pytest.approx(error(wb.model, model, batches), rel=0.15)


def test_a_language_model_is_scanned_through_the_users_own_metric():
    model, inputs = ZOO["hf_gpt2"]()

    def loss(model):
        return model(**inputs, labels=inputs["input_ids"]).loss

    wb = workbench.Workbench(model, inputs)
    wb.set_metric(loss)
    for name, value in wb.sensitivity("*.mlp", 0.75, by="layer")[0.75].items():
        workbench.surgery.prune(pruned := copy.deepcopy(model), name, 0.75)
        assert value == pytest.approx(loss(pruned).item(), abs=1e-5)
    assert model.config.use_cache


def test_the_layers_before_the_one_under_test_do_not_run_again():
    wb, _, _ = scored(residual)
    runs, first = [], wb.model.blocks[0].up
    first.forward = lambda x: (runs.append(1), type(first).forward(first, x))[1]
    table = wb.sensitivity(["blocks.2", "blocks.3"], [0.1, 0.3, 0.5, 0.7, 0.9], by="layer")
    assert table.drop(columns="locked").notna().sum().sum() == 20
    assert len(runs) <= 3


def test_what_cannot_be_cut_is_locked_and_has_no_value():
    table = scored(residual)[0].sensitivity()
    assert "output" in table.locked["head"]
    assert table.loc["head", [0.25, 0.5, 0.75]].isna().all()


def test_an_interrupted_scan_leaves_the_model_and_goes_on_from_where_it_stopped():
    model, batches = residual()
    wb, calls = calibrated(model, batches), []

    def metric(edited):
        calls.append(1)
        if len(calls) == 20:
            raise KeyboardInterrupt
        return error(edited, model, batches)

    wb.set_metric(metric)
    with pytest.raises(KeyboardInterrupt):
        wb.sensitivity(by="layer")
    assert_state(wb.model, state(model))
    table = wb.sensitivity(by="layer")
    assert len(calls) < 20 + 27
    assert table.equals(scored(lambda: (model, batches))[0].sensitivity(by="layer"))


def test_a_scan_is_not_reused_after_training():
    wb, _, _ = scored(residual)
    before = wb.sensitivity("head", 0.5, by="layer")
    with torch.no_grad():
        wb.model.blocks[0].up.weight.mul_(2)
    assert wb.sensitivity("head", 0.5, by="layer")[0.5].item() != before[0.5].item()


def test_the_heat_map_has_the_tables_values():
    wb, _, _ = scored(cnn)
    table = wb.sensitivity()
    texts = [text.get_text() for text in wb.plot_sensitivity().axes[0].texts]
    assert "locked" in texts
    assert [float(text) for text in texts[:3]] == pytest.approx(table.iloc[0, :3].tolist(), rel=1e-3)


class Compiled(torch.nn.Linear):
    def forward(self, x):
        with torch._C.DisableTorchFunction():  # as in TorchScript or a C++ extension
            return super().forward(x)


def test_a_weight_that_compiled_code_reads_is_scanned_like_any_other():
    tables = []
    for middle in (Compiled, torch.nn.Linear):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), middle(8, 8), torch.nn.Linear(8, 4))
        tables.append(workbench.Workbench(model, torch.randn(4, 8)).sensitivity(by="layer"))
    assert tables[0].equals(tables[1])
