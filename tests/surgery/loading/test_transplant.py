import copy

import pytest
import torch
from torch import nn

import workbench
from workbench import Workbench, WorkbenchError


def network(classes=3, bias=True):
    blocks = [nn.Sequential(nn.Linear(4, 4, bias=bias), nn.BatchNorm1d(4)) for _ in range(3)]
    model = nn.Sequential()
    model.layers, model.head = nn.Sequential(*blocks), nn.Linear(4, classes)
    model(torch.randn(8, 4))
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    return model


def assert_holds(model, expected):
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


def spliced(model, donor, prefix):
    given = {name: value for name, value in donor.state_dict().items() if name.startswith(prefix)}
    return copy.deepcopy(model.state_dict()) | given


def test_only_the_target_is_filled_and_the_report_is_of_it_alone(tmp_path):
    model, donor = network(), network(classes=7)
    torch.save({f"net.{k}": v for k, v in donor.state_dict().items()} | {"net.aux": torch.ones(9)}, tmp_path / "b.pth")
    before, expected = copy.deepcopy(model), spliced(model, donor, "layers.1")
    wb = Workbench(model)
    report = wb.load(tmp_path / "b.pth", target="layers.1")
    assert not report.unused
    assert_holds(model, expected)
    assert (report.share, report.complete, report.target) == (1, True, ["layers.1"])
    assert list(report.table().index) == [name for name in expected if name.startswith("layers.1")]
    assert report.summary.startswith("Loaded only 'layers.1': 100% of the target's parameters and 7 of 7 tensors")
    replayed, scripted = copy.deepcopy(before), copy.deepcopy(before)
    wb.recipe.save(tmp_path / "recipe.json")
    Workbench(replayed).apply(tmp_path / "recipe.json")
    exec(wb.code(), {"model": scripted})
    assert_holds(replayed, expected)
    assert_holds(scripted, expected)
    wb.undo()
    assert_holds(model, before.state_dict())


def test_what_does_not_fit_within_the_target_is_still_reported():
    wb = Workbench(network(bias=False))
    assert wb.load(network(), target="layers.0").unused == ["layers.0.0.bias"]
    with pytest.raises(WorkbenchError, match=r"does not fit the target exactly.*layers.0.0.bias"):
        wb.load(network(), target="layers.0", strict=True)
    assert wb.load(network(), target="layers.0.0.weight", strict=True).changed == ["layers.0.0.weight"]
    report = Workbench(network()).load(network(bias=False), target="layers.2.0")
    assert (report.missing, report.share) == (["layers.2.0.bias"], 16 / 20)
    with pytest.raises(WorkbenchError, match="fits the target"):
        wb.load(network(classes=9), target="head")


def test_a_block_that_the_source_lacks_is_not_filled_from_another():
    shallow = network()
    del shallow.layers[2]
    with pytest.raises(WorkbenchError, match=r"Missing from the checkpoint: 'layers\.2'"):
        Workbench(network()).load(shallow, target="layers.2")


def test_the_source_may_be_the_layer_alone_or_another_block():
    wb, donor = Workbench(network()), network()
    wb.load(donor.layers[0], target="layers.2", strict=True)
    assert_holds(wb.model.layers[2], donor.layers[0].state_dict())
    wb.load(donor, target="layers.1", rename={"layers.0": "layers.1"}, drop="layers.1", strict=True)
    assert_holds(wb.model.layers[1], donor.layers[0].state_dict())


@pytest.mark.parametrize(("target", "error"), [("1", "holds no weights"), ("9", "No layer matches"), ([], "is empty")])
def test_a_target_with_nothing_to_fill_is_refused(target, error):
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    with pytest.raises(WorkbenchError, match=error):
        workbench.surgery.load(model, copy.deepcopy(model), target=target)


def test_a_tied_weight_is_filled_under_both_names_unless_the_source_has_two():
    def pair(tied):
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        model[1].weight = model[0].weight if tied else model[1].weight
        return model

    wb, donor = Workbench(pair(True)), pair(True)
    report = wb.load({name: value for name, value in donor.state_dict().items() if name != "1.weight"}, target="1")
    assert torch.equal(wb.model[1].weight, donor[0].weight)
    assert report.loaded == ["0.weight", "1.weight", "1.bias"]
    assert "Tied to the target, and so filled with it: '0.weight'." in report.notes
    with pytest.raises(WorkbenchError, match="other values for each"):
        wb.load(pair(False), target="1")


def test_extra_state_outside_the_target_is_left_alone():
    class Counting(nn.Linear):
        count = 0

        def get_extra_state(self):
            return self.count

        def set_extra_state(self, state):
            self.count = state

    model, donor = (nn.Sequential(Counting(2, 2), Counting(2, 2)) for _ in "ab")
    donor[0].count = donor[1].count = 5
    assert Workbench(model).load(donor, target="1", strict=True).complete
    assert [layer.count for layer in model] == [0, 5]


@pytest.fixture
def files(tmp_path):
    model, donor = network(), network().bfloat16()
    torch.save(model.state_dict(), tmp_path / "a.pth")
    torch.save(donor.state_dict(), tmp_path / "b.pth")
    return model, tmp_path / "a.pth", tmp_path / "b.pth"


def test_a_stream_and_a_model_on_the_meta_device_give_the_bits_of_a_transplant_in_memory(files, tmp_path):
    model, a, b = files
    wb, lazy = Workbench(model), Workbench(copy.deepcopy(model).to("meta"), weights=a)
    for each in (wb, lazy):
        each.load(b, target="layers.1")
        each.prune("kind:linear", amount=0.5)
    report = workbench.apply_to_checkpoint(wb.recipe, a, tmp_path / "streamed")
    lazy.save(tmp_path / "lazy")
    assert "layers.1.1.running_mean" in report.changed
    for folder in ("streamed", "lazy"):
        assert_holds(model, dict(workbench.open_checkpoint(tmp_path / folder)))
    torch.save(network().state_dict(), b)
    with pytest.raises(WorkbenchError, match="has changed since the recipe was made"):
        workbench.apply_to_checkpoint(wb.recipe, a, tmp_path / "other")


def test_a_stream_never_loses_a_mask_to_a_transplant(files, tmp_path):
    model, a, b = files
    wb, lazy = Workbench(model), Workbench(copy.deepcopy(model).to("meta"), weights=a)
    for each in (wb, lazy):
        each.prune("layers.1.0", amount=0.5)
    wb.load(b, target="layers.1")
    with pytest.raises(WorkbenchError, match="when the model is in memory"):
        workbench.apply_to_checkpoint(wb.recipe, a, tmp_path / "out")
    with pytest.raises(WorkbenchError, match="Load first"):
        lazy.load(b, target="layers.1")
