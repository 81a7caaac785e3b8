import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn

from tests import zoo
from workbench import Workbench, WorkbenchError, restore, surgery


@pytest.mark.parametrize("name", ["resnet18", "squeezenet1_1", "mobilenet_v3_small", "googlenet", "vit_b_32"])
def test_torchvision_gets_the_shapes_of_its_own_constructor(name):
    with torch.device("meta"):
        options = {"init_weights": False} if name == "googlenet" else {}
        model, expected = (torchvision.models.get_model(name, num_classes=n, **options) for n in (1000, 7))
    surgery.replace_head(model, 7)
    assert shapes(model) == shapes(expected)


@pytest.mark.parametrize("classes", [1000, 0])
@pytest.mark.parametrize(
    "name", ["deit_tiny_distilled_patch16_224", "mobilenetv3_small_050", "convnext_atto", "dla34", "levit_128s"]
)
def test_timm_gets_the_shapes_of_its_own_constructor(name, classes):
    if (name, classes) == ("levit_128s", 0):
        name = "resnet18"  # with no classes, LeViT also drops the norm in front of its head
    model, expected = (timm.create_model(name, num_classes=n) for n in (classes, 7))
    surgery.replace_head(model, 7)
    assert shapes(model) == shapes(expected)
    assert model.num_classes == 7


def shapes(model):
    return {name: parameter.shape for name, parameter in model.named_parameters()}


def test_a_transformers_model_computes_its_own_loss_and_reloads(tmp_path):
    config = transformers.DistilBertConfig(vocab_size=30, dim=8, n_layers=1, n_heads=2, hidden_dim=8)
    model = transformers.DistilBertForSequenceClassification(config).double().eval()
    inputs = {"input_ids": torch.ones(2, 4, dtype=torch.long)}
    Workbench(model, inputs).replace_head(5)
    result = model(**inputs, labels=torch.tensor([4, 0]))
    assert result.loss == nn.functional.cross_entropy(result.logits, torch.tensor([4, 0]))
    model.save_pretrained(tmp_path)
    assert torch.equal(zoo.outputs(type(model).from_pretrained(tmp_path)(**inputs))[0], result.logits)


def test_the_head_follows_a_widening_layer_in_float64():
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 3), nn.Softmax(1))
    wb = Workbench(model.double().eval(), torch.ones(1, 4).double())
    wb.freeze()
    wb.replace_head(9)
    head = model[3]
    assert (head.weight.shape, head.weight.dtype, head.training) == ((9, 32), torch.float64, False)
    assert head.weight.requires_grad


def test_a_model_with_no_head_says_how_to_name_one():
    with pytest.raises(WorkbenchError, match="target="):
        surgery.replace_head(nn.Sequential(nn.Conv2d(3, 3, 3), nn.ReLU()), 2)


class Branches(nn.Module):
    def __init__(self, **widths):
        super().__init__()
        self.names = list(widths)
        for name, width in widths.items():
            self.add_module(name, nn.Linear(8, width))
        self.trunk = nn.Linear(4, 8)  # defined last, and run first

    def forward(self, x):
        return [self.get_submodule(name)(self.trunk(x)) for name in self.names]


@pytest.mark.parametrize("inputs", [None, torch.ones(2, 4)])
@pytest.mark.parametrize("widths", [{"out": 5}, {"policy": 5, "value": 1}, {"fc": 5, "projection": 6}])
def test_the_classifier_need_not_be_defined_last_or_run_last(widths, inputs):
    model = Branches(**widths)
    surgery.replace_head(model, 7, inputs=inputs)
    assert shapes(model) == shapes(Branches(**widths | {next(iter(widths)): 7}))


@pytest.mark.parametrize("inputs", [None, torch.ones(2, 4)])
def test_it_refuses_where_it_cannot_tell(inputs):
    with pytest.raises(WorkbenchError, match=r"'age_head' \(5 outputs\), 'mood_head' \(3 outputs\)"):
        surgery.replace_head(Branches(age_head=5, mood_head=3), 7, inputs=inputs)
    model = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5))
    with pytest.raises(WorkbenchError, match=r"fails .*in layer '1'"):
        surgery.replace_head(model, 7, inputs=inputs)
    assert model[0].out_features == 5


class CosineLinear(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes, bias=False)
        self.scale, self.eps = nn.Parameter(torch.tensor(16.0)), 1e-3

    def forward(self, x):
        return self.scale * torch.cosine_similarity(x[:, None], self.weight, dim=-1, eps=self.eps)


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("norm", [lambda layer: layer, nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
@pytest.mark.parametrize("kind", [nn.Linear, CosineLinear])
def test_a_new_head_keeps_the_forward_and_the_weight_norm_of_the_old(kind, norm, tmp_path):
    def build(classes):
        return nn.Sequential(nn.Linear(4, 8), norm(kind(8, classes)))

    wb, fresh, x = Workbench(build(5), torch.ones(2, 4)), build(7), torch.randn(3, 4)
    wb.replace_head(7)
    fresh.load_state_dict(wb.model.state_dict())
    wb.save(tmp_path)
    assert torch.equal(wb.model(x), fresh(x))
    assert torch.equal(restore(tmp_path, build(5))(x), fresh(x))
