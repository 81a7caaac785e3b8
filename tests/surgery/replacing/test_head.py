import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn

from tests import zoo
from workbench import Workbench, WorkbenchError, surgery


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
