"""Grids through training, other edits and files."""

import copy
import pickle

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import workbench
from tests.models import convnet, images, snapshot
from tests.surgery.quantizing.test_quantize import correlated, grids, mlp
from workbench import Workbench, WorkbenchError, surgery


def on_grids(model):
    """Counted without the grid's own code: no group has more values than its bits allow."""
    for name, grid in grids(model).items():
        weight, (bits, size, *_) = model.get_parameter(name), grid.scheme
        assert all(len(group.unique()) <= 2**bits for row in weight for group in row.split(size or len(row)))
        assert grid.holds(weight)
    return list(grids(model))


def train(model, optimizer, steps):
    inputs = correlated(16, 32)
    for _ in range(steps):
        optimizer.zero_grad()
        (model(inputs) - inputs[:, :8]).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
def test_training_is_that_of_latent_weights_with_a_straight_through_gradient(kind):
    model, rate = mlp(), 0.02 if kind is torch.optim.SGD else 0.001  # far below a step of the grid
    surgery.quantize(model, "0", 4)
    grid, start, latent = grids(model)["0.weight"], model[0].weight.clone(), mlp()
    latent.load_state_dict(model.state_dict())
    train(model, still := kind(model.parameters(), 0.0), 1)
    assert torch.equal(model[0].weight, start)
    latent[0].weight.data += still.state[model[0].weight]["grid_remainder"] * grid.scales
    low, high = ((end - grid.zero_points) * grid.scales for end in (-8.5, 7.5))
    optimizer, inputs = kind(latent.parameters(), rate), correlated(16, 32)
    for _ in range(40):
        optimizer.zero_grad()
        weight = latent[0].weight + (grid.rounded(latent[0].weight) - latent[0].weight).detach()
        (torch.func.functional_call(latent, {"0.weight": weight}, inputs) - inputs[:, :8]).square().mean().backward()
        optimizer.step()
        latent[0].weight.data.clamp_(low, high)
    train(model, kind(model.parameters(), rate), 40)
    assert on_grids(model)
    assert (model[0].weight != start).sum() > 20
    assert (model[0].weight != grid.rounded(latent[0].weight)).sum() <= 1


@pytest.mark.parametrize("bits", [4, 8])
def test_steps_of_nothing_move_no_weight_in_half_precision(bits):
    surgery.quantize(layer := mlp()[0].bfloat16(), bits=bits)
    before, optimizer = layer.weight.clone(), torch.optim.SGD(layer.parameters(), 0.1)
    layer.weight.grad = torch.zeros_like(before)
    for _ in range(20):
        optimizer.step()
    assert torch.equal(layer.weight, before)


def test_masks_and_frozen_rows_hold_beside_the_grid():
    wb = Workbench(model := mlp())
    wb.quantize(bits=4, group_size=16)
    wb.prune(pattern="2:4")
    wb.freeze_rows("0", [0])
    before = model[0].weight.clone()
    train(model, torch.optim.AdamW(model.parameters(), 0.02), 10)
    assert len(on_grids(model)) == 2
    assert not model[0].weight[~surgery.get_masks(model)["0.weight"]].any()
    assert torch.equal(model[0].weight[0], before[0])
    assert not torch.equal(model[0].weight, before)


def test_distill_recovers_with_the_quantized_weights_alone():
    model, data = mlp(), correlated(2048, 32)
    wb, original = Workbench(model, data[:64]), copy.deepcopy(model)
    wb.quantize(bits=3)
    wb.freeze("*.bias")
    before = (model(data[:64]) - original(data[:64])).square().mean()
    wb.distill(list(data[64:].split(64)), steps=100)
    assert (model(data[:64]) - original(data[:64])).square().mean() < 0.5 * before
    assert len(on_grids(model)) == 2


def test_a_resumed_run_goes_on_exactly(tmp_path):
    def run(quantized):
        model = mlp()
        surgery.quantize(model, bits=4, activations=True) if quantized else None
        return model, torch.optim.Adam(model.parameters(), 0.002), torch.optim.swa_utils.AveragedModel(model)

    model, optimizer, ema = run(True)
    for _ in range(2):
        train(model, optimizer, 5)
        ema.update_parameters(model)
    workbench.save_checkpoint(tmp_path / "run.pth", model, optimizer=optimizer, ema=ema)
    other, its_optimizer, its_ema = run(False)
    workbench.resume(tmp_path / "run.pth", other, optimizer=its_optimizer, ema=its_ema)
    train(model, optimizer, 10)
    train(other, its_optimizer, 10)
    assert snapshot(other) == snapshot(model)
    assert snapshot(its_ema) == snapshot(ema)
    assert len(on_grids(other)) == 2


def test_copies_saves_and_undo_keep_grids_and_int8_inputs(tmp_path):
    wb, inputs = Workbench(model := mlp()), correlated(4, 32)
    unedited = model(inputs)
    wb.quantize(bits=4, group_size=16, activations=True)
    wb.save(tmp_path)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), workbench.restore(tmp_path, mlp())):
        assert torch.equal(other(inputs), model(inputs))
        train(other, torch.optim.SGD(other.parameters(), 0.1), 2)
        assert len(on_grids(other)) == 2
    wb.undo()
    assert torch.equal(model(inputs), unedited)
    assert not grids(model)


@pytest.mark.parametrize("activations", [False, True])
@pytest.mark.parametrize(("size", "repair"), [(None, False), (16, False), (16, True)])
def test_slim_keeps_the_codes_unless_it_cuts_into_groups(size, repair, activations):
    wb = Workbench(model := mlp(), correlated(8, 32))
    wb.quantize(bits=4, group_size=size, activations=activations)
    wb.calibrate([correlated(256, 32)]) if repair else None
    before, columns = snapshot(model), model[2].weight.T.tolist()
    report = wb.slim("0", 0.25, repair=repair)
    assert model[2].weight.shape == (8, 36)
    assert len(on_grids(model)) == 2
    assert all(column in columns for column in model[2].weight.T.tolist()) == (size is None)
    assert any("rounded again" in note for note in report.notes) == bool(size and not repair)
    wb.undo()
    assert snapshot(model) == before


@pytest.mark.parametrize("options", [{"bits": 4}, {"bits": 3, "symmetric": True}, {"activations": True}])
def test_folding_keeps_the_grid_and_the_output(options):
    model = convnet().eval()
    for norm in (each for each in model.modules() if isinstance(each, nn.BatchNorm2d)):
        norm.weight.data.normal_()[0] = 0
    wb = Workbench(model, images())
    wb.quantize(**options)
    names, before = on_grids(model), model(images())
    assert wb.fold_norms().changed
    assert on_grids(model) == names
    torch.testing.assert_close(model(images()), before, atol=1e-2 if "activations" in options else 1e-4, rtol=0)


def test_lora_on_a_grid_trains_and_merges_exactly(tmp_path):
    wb, inputs = Workbench(model := mlp(), correlated(4, 32)), correlated(4, 32)
    wb.quantize(bits=4, group_size=16)
    start = model(inputs)
    wb.add_lora(seed=0)
    train(model, torch.optim.Adam(model.parameters(), 0.01), 30)
    trained = model(inputs)
    assert (trained - start).abs().max() > 0.1
    wb.save(tmp_path)
    assert torch.equal(workbench.restore(tmp_path, mlp())(inputs), trained)
    wb.merge_lora()
    assert torch.equal(model(inputs), trained)
    assert len(on_grids(model)) == 2
    wb.undo()
    wb.finalize()
    assert torch.equal(model(inputs), trained)
    assert not grids(model)
    wb.undo()
    wb.slim("0", 0.25)
    wb.merge_lora()
    assert len(on_grids(model)) == 2


def test_lora_from_before_the_grid_merges_only_without_it():
    wb = Workbench(model := mlp(), correlated(4, 32))
    wb.add_lora(seed=0)
    model[0].lora.B.data.normal_()
    assert "merge it first" in str(wb.quantize())
    with pytest.raises(WorkbenchError, match="release_grids"):
        wb.merge_lora()
    wb.release_grids()
    assert wb.merge_lora().changed


def test_a_load_that_is_rounded_says_so():
    wb = Workbench(model := mlp())
    wb.quantize(bits=6)
    own, other = copy.deepcopy(model.state_dict()), {name: 50 * each for name, each in mlp().state_dict().items()}
    with pytest.raises(WorkbenchError, match="quantized"):
        wb.load(other, strict=True)
    assert "100%" not in wb.load(other).summary
    assert len(on_grids(model)) == 2
    assert (model[0].weight - other["0.weight"]).abs().max() < other["0.weight"].abs().max() / 60
    wb.undo()
    wb.load(own, strict=True)


def test_new_shapes_and_casts_keep_the_grid():
    wb = Workbench(model := convnet(), images())
    wb.quantize(bits=3)
    names = on_grids(model)
    wb.set_input_channels(5)
    assert on_grids(model) == names
    assert on_grids(model.bfloat16()) == names
    model.float()
    assert "off_grid" in [finding.kind for finding in wb.check()]
    wb.quantize(bits=3)
    assert on_grids(model) == names


@pytest.mark.parametrize("planned", [False, True])
def test_rounding_streams_with_the_result_that_it_has_in_memory(planned, tmp_path):
    def edit(wb):
        wb.quantize(bits={"0": 4, "2": 6}, group_size=16)
        wb.prune(pattern="2:4")
        return wb

    save_file(mlp().state_dict(), source := tmp_path / "model.safetensors")
    wb = edit(Workbench(mlp()))
    if planned:
        edit(Workbench(mlp().to("meta"), weights=source)).save(tmp_path / "out")
    else:
        workbench.apply_to_checkpoint(wb.recipe, source, tmp_path / "out", progress=False)
    restored = workbench.restore(tmp_path / "out", mlp())
    torch.testing.assert_close(restored.state_dict(), wb.model.state_dict(), atol=0, rtol=0)
    assert all(torch.equal(grid.encoded, grids(restored)[name].encoded) for name, grid in grids(wb.model).items())
    wb.finalize()
    workbench.apply_to_checkpoint(wb.recipe, source, tmp_path / "plain", progress=False)
    assert not grids(workbench.restore(tmp_path / "plain", mlp()))


def test_gptq_does_not_stream(tmp_path):
    wb = Workbench(mlp())
    wb.calibrate([correlated(8, 32)])
    wb.quantize()
    with pytest.raises(WorkbenchError, match="method='round'"):
        workbench.apply_to_checkpoint(wb.recipe, mlp().state_dict(), tmp_path / "out")
