import copy
import pkgutil

import pytest
import timm
import torch
from timm.models import adapt_model_from_string
from torch import nn

import workbench
from tests.analysis.channels import oracle
from tests.analysis.channels.networks import conv, images, norm
from tests.zoo import ZOO
from workbench import Workbench, WorkbenchError
from workbench.surgery.slimming.edit import slim
from workbench.surgery.slimming.resizing import resize_to
from workbench.surgery.slimming.shape_files import save_shapes


def shapes(model):
    return {name: tensor.shape for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("parent", ["ecaresnet50d", "efficientnet_b1"])
def test_timms_pruned_models_are_rebuilt_from_their_parents(parent, tmp_path):
    path = tmp_path / "shapes.txt"
    path.write_bytes(pkgutil.get_data("timm.models", f"_pruned/{parent}_pruned.txt"))
    theirs = timm.create_model(f"{parent}_pruned").eval()
    options = {"pad_type": "same", "bn_eps": 1e-3} if parent == "efficientnet_b1" else {}
    ours = resize_to(timm.create_model(parent, **options).eval(), path)
    assert shapes(ours) == shapes(theirs)
    assert ours.num_features == theirs.num_features
    ours.load_state_dict(theirs.state_dict())
    assert oracle.distance(ours, theirs, images(side=64)) < 1e-5


@pytest.mark.parametrize("name", ["tv_mobilenet_v2", "timm_ghostnet_050", "tv_vit", "hf_gpt2", "hf_llama"])
@pytest.mark.parametrize("with_inputs", [True, False])
def test_a_thinner_checkpoint_loads_with_its_running_statistics(name, with_inputs, tmp_path):
    thin, inputs = ZOO[name]()
    model = copy.deepcopy(thin)
    slim(thin, inputs, amount=0.3, scope="global")
    torch.save(thin.state_dict(), tmp_path / "thin.pth")
    resize_to(model, tmp_path / "thin.pth", inputs if with_inputs else None)
    model.load_state_dict(torch.load(tmp_path / "thin.pth"))
    assert oracle.distance(model, thin, inputs) == 0


def test_timm_reads_the_shape_files_that_we_write(tmp_path):
    thin, parent = (timm.create_model("resnet10t").eval() for _ in range(2))
    slim(thin, images(side=32), amount=0.4)
    path = save_shapes(thin, tmp_path / "shapes.txt")
    assert shapes(adapt_model_from_string(parent, path.read_text())) == shapes(thin)
    assert shapes(resize_to(parent, path)) == shapes(thin)


def small():
    return nn.Sequential(conv(3, 8), norm(8), conv(8, 8, groups=8), conv(8, 2)).eval()


THIN = "0.weight:[6, 3, 3, 3]***1.weight:[6]***2.weight:[6, 1, 3, 3]***3.weight:[2, 6, 3, 3]"


@pytest.mark.parametrize("text", [THIN, "\ufeff" + THIN.replace("***", "\r\n") + "\r\n"])
def test_resizing_is_an_edit_that_undoes_and_restores(text, tmp_path):
    (tmp_path / "shapes.txt").write_text(text, encoding="utf-8")
    wb = Workbench(small(), images())
    before = oracle.state(wb.model)
    wb.resize_to(tmp_path / "shapes.txt")
    assert (wb.model[2].groups, wb.model[1].running_var.shape) == (6, (6,))
    wb.save(tmp_path / "saved")
    assert oracle.state(workbench.restore(tmp_path / "saved", small())) == oracle.state(wb.model)
    wb.undo()
    assert oracle.state(wb.model) == before


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no shapes"),
        ("0.weight:[6, 3, 3, 3]***1.weight:six", "Entry 2"),
        ("other.weight:[4]", "No tensor of"),
        ("0.weight:[16, 3, 3, 3]", "only narrows"),
        ("0.weight:[6, 3, 1, 1]", "more than width"),
        ("0.weight:[6, 3, 3, 3]", "no longer runs"),
        (f"{THIN}***1.weight:[5]", "two shapes"),
    ],
)
def test_a_source_that_does_not_fit_is_explained(text, message, tmp_path):
    (tmp_path / "shapes.txt").write_text(text)
    model = small()
    before = oracle.state(model)
    with pytest.raises(WorkbenchError, match=message):
        resize_to(model, tmp_path / "shapes.txt")
    assert oracle.state(model) == before
