import re
from collections import OrderedDict

import pytest
import torch
from torch import nn

from tests.models import convnet, gpt2, mlp
from workbench import Workbench, WorkbenchError, surgery

CONVS = ["stem.0", *(f"blocks.{n}.conv{m}" for n in range(3) for m in (1, 2))]


@pytest.mark.parametrize(
    ("target", "roots"),
    [
        ("blocks.1", ["blocks.1"]),
        ("fc.weight", ["fc.weight"]),
        ("blocks.*.bn", ["blocks.0.bn", "blocks.1.bn", "blocks.2.bn"]),
        (r"re:blocks\.[02]\.conv1", ["blocks.0.conv1", "blocks.2.conv1"]),
        (re.compile(r"fc\.b"), ["fc.bias"]),
        (nn.Conv2d, CONVS),
        ("kind:conv", CONVS),
        ("kind:linear", ["fc"]),
        ("kind:head", ["fc"]),
        ("kind:norm", ["stem.1", "blocks.0.bn", "blocks.1.bn", "blocks.2.bn"]),
        ("kind:prunable", [*CONVS, "fc"]),
        ("kind:quantizable", [*CONVS, "fc"]),
        ("before:blocks.1.bn", ["stem", "blocks.0", "blocks.1.conv1"]),
        (["fc", "stem"], ["stem", "fc"]),
    ],
)
def test_each_form_of_target(target, roots):
    assert surgery.select(convnet(), target).roots == roots


def test_leaves_are_the_modules_without_children():
    model = convnet()
    leaves = [name for name, module in model.named_modules() if not list(module.children())]
    assert surgery.select(model, "kind:leaf").names == leaves


def test_modules_and_tensors_are_targets():
    model = convnet()
    assert surgery.select(model, [model.stem, model.fc.bias]).roots == ["stem", "fc.bias"]


def test_arguments_narrow_and_selections_combine():
    wb = Workbench(convnet())
    picked = wb.select("blocks", nn.Conv2d, exclude="*.conv2")
    assert picked.names == ["blocks.0.conv1", "blocks.1.conv1", "blocks.2.conv1"]
    assert (picked & wb.select("blocks.1")).names == ["blocks.1.conv1"]
    assert (picked - wb.select("blocks.1") | wb.select("fc")).names == ["blocks.0.conv1", "blocks.2.conv1", "fc"]


def test_a_path_is_not_a_prefix_of_text():
    model = nn.Sequential(OrderedDict(layer1=nn.Linear(2, 2), layer10=nn.Linear(2, 2)))
    assert surgery.select(model, "layer1").names == ["layer1"]


def test_a_regular_expression_matches_from_the_start():
    with pytest.raises(WorkbenchError, match="No layer matches"):
        surgery.select(convnet(), "re:conv1")


def test_before_follows_the_order_of_running():
    class Backwards(nn.Module):
        def __init__(self):
            super().__init__()
            self.last, self.middle, self.first = (nn.Linear(2, 2) for _ in range(3))

        def forward(self, x):
            return self.last(self.middle(self.first(x)))

    assert Workbench(Backwards(), torch.ones(1, 2)).select("before:middle").names == ["first"]


def wrappers():
    from torch.ao.quantization import QuantWrapper
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    return [nn.DataParallel, torch.compile, checkpoint_wrapper, QuantWrapper]


@pytest.mark.parametrize("wrap", wrappers())
def test_paths_see_through_wrappers(wrap):
    model = convnet()
    conv, names = model.blocks[1].conv1, list(dict(model.named_parameters()))
    model.blocks[1] = wrap(model.blocks[1])
    wrapped = wrap(model)
    assert surgery.get_layer(wrapped, "blocks.1.conv1") is conv
    assert list(surgery.select(wrapped).parameters) == names


@pytest.mark.filterwarnings("ignore")
def test_quantized_layers_are_the_quantization_aware_ones():
    from torch.ao import quantization

    model = mlp().train()
    model[2].qconfig = quantization.get_default_qat_qconfig()
    quantization.prepare_qat(model, inplace=True)
    assert surgery.select(model, "kind:quantized").roots == ["2"]
    assert surgery.select(model, "kind:quantizable").roots == ["0", "2", "4"]


def test_prunable_takes_conv1d_and_leaves_a_tied_head():
    roots = surgery.select(gpt2(), "kind:prunable").roots
    parts = ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
    assert roots == [f"transformer.h.{n}.{part}" for n in range(2) for part in parts]


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("blocks.0.conv", "Did you mean .*'blocks.0.conv[12]'"),
        ("conv1", r"Use '\*.conv1' for all"),
        ("kind:norms", "The kinds are .*'norm'"),
        ("re:(", "not a valid regular expression"),
        (nn.LSTM, "the class LSTM"),
        (nn.Linear(1, 1), "not part of the model"),
        (3, "not a target"),
        ([], "empty"),
    ],
)
def test_a_bad_target_says_why(target, message):
    with pytest.raises(WorkbenchError, match=message):
        surgery.select(convnet(), target)


def test_a_list_that_holds_itself_is_refused():
    endless = []
    endless.append(endless)
    with pytest.raises(WorkbenchError, match="nested up to 30"):
        surgery.select(mlp(), endless)


def test_walking_and_flattening_agree_with_timm():
    from timm.models import _manipulate as timm

    model = convnet()
    for depth_first in (False, True):
        for include_root in (False, True):
            options = {"depth_first": depth_first, "include_root": include_root}
            assert list(surgery.walk(model, **options)) == list(timm.named_modules(model, **options))
    assert surgery.flatten(model) == list(timm.flatten_modules(model.named_children(), depth=1))


def test_setting_a_layer_by_path_returns_the_old_one():
    model, new = convnet(), nn.GELU()
    old = model.blocks[1].act
    assert surgery.set_layer(model, "blocks.1.act", new) is old
    assert model.blocks[1].act is new


def test_parameters_without_the_head():
    model = convnet()
    assert list(map(id, surgery.parameters_without_head(model))) == list(map(id, model.parameters()))[:-2]


def test_before_a_name_without_its_prefix_offers_the_whole_target():
    model = nn.ModuleDict({"model": nn.ModuleDict({"backbone": convnet()})})
    with pytest.raises(WorkbenchError, match=r"Did you mean 'before:model\.backbone\.fc'\?"):
        surgery.select(model, "before:fc")
