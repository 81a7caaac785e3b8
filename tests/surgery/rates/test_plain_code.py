"""`groups_code` is run on a fresh copy of each model, and must give what the workbench gives."""

import random

import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from tests.models import convnet, gpt2, mlp
from workbench import Workbench, WorkbenchError


def odd():
    names = [
        "a*",
        "a",
        "[0]",
        "0",
        "?",
        'q"\\',
        "it's",
        "{i}",
        "x\nimport os",
        "\u00e9, \U0001f600",
        "01",
        "02",
        "03",
        "module",
    ]
    return nn.ModuleDict({name: nn.Sequential(*(nn.Linear(2, 2) for _ in range(4))) for name in names})


def wrapped():
    model = convnet()
    model.stem = checkpoint_wrapper(model.stem)
    return nn.DataParallel(model)


def bert():
    return transformers.BertForMaskedLM(transformers.BertConfig(num_hidden_layers=12))


TOWER = {"num_hidden_layers": 3}
MODELS = {
    "mlp": mlp,
    "gpt2": gpt2,
    "bert": bert,
    "t5": lambda: transformers.T5ForConditionalGeneration(transformers.T5Config(num_layers=4)),
    "clip": lambda: transformers.CLIPModel(transformers.CLIPConfig(text_config=TOWER, vision_config=TOWER)),
    "mixtral": lambda: transformers.MixtralForCausalLM(transformers.MixtralConfig(**TOWER)),
    "resnet": torchvision.models.resnet18,
    "vit": lambda: timm.create_model("vit_tiny_patch16_224", depth=4),
    "transformer": lambda: nn.Transformer(8, 2, 3, 3, batch_first=True),
    "lstm": lambda: nn.LSTM(2, 2, 3),
    "lazy": lambda: nn.Sequential(nn.LazyLinear(2), nn.Linear(2, 2)),
    "odd": odd,
    "wrapped": wrapped,
    "wrapped and odd": lambda: nn.DataParallel(odd()),
}


def build(name):
    with torch.device("meta"):
        return MODELS[name]()


def described(model, groups):
    numbers = {parameter: number for number, parameter in enumerate(model.parameters())}
    flags = [parameter.requires_grad for parameter in model.parameters()]
    return flags, [group | {"params": [numbers[each] for each in group["params"]]} for group in groups]


def assert_repeats(wb, fresh):
    next(fresh.parameters()).requires_grad = False
    exec(code := wb.groups_code(), {}, found := {"model": fresh})
    assert described(fresh, found["param_groups"]) == described(wb.model, wb.param_groups()), code
    assert "workbench" not in code
    return code


@pytest.mark.parametrize("name", MODELS)
def test_the_code_gives_the_same_flags_and_groups(name):
    rng, wb = random.Random(name), Workbench(build(name))
    layers = [each for each in wb.select().modules.values() if list(each.parameters())][1:] or [*wb.model.parameters()]
    wb.set_rates(0.01, layer_decay=0.8, weight_decay=0.05)
    assert_repeats(wb, build(name))
    wb.set_rates(1e-5, layer_decay=0.5, min_scale=0.2, decay_biases=True, target=layers[0], eps=1e-6)
    wb.group(rng.sample(layers, 2), name='my "group"\n', lr=0.3, betas=(0.5, 0.6))
    wb.group(name=rng.choice(wb.param_groups())["name"], lr=0.7)
    wb.freeze(layers[-1])
    assert_repeats(wb, build(name))
    wb.set_rates(layer_decay=1)
    assert_repeats(wb, build(name))


def test_the_code_for_bert_is_short():
    wb = Workbench(build("bert"))
    wb.set_rates(2e-5, layer_decay=0.8, weight_decay=0.01)
    wb.freeze(["bert.embeddings", *(f"bert.encoder.layer.{n}" for n in range(4))])
    code = assert_repeats(wb, build("bert"))
    assert len(code.splitlines()) < 32
    assert '"bert.encoder.layer.[0-3].*"' in code


def test_the_code_for_a_wrapped_model_serves_the_bare_one_and_refuses_another():
    wb = Workbench(wrapped())
    wb.group("fc", lr=0.5)
    code = assert_repeats(wb, convnet())
    with pytest.raises(AssertionError, match="another model"):
        exec(code, {"model": mlp()})


def test_the_code_says_what_it_does_not_repeat():
    wb = Workbench(convnet())
    assert "#" not in wb.groups_code()
    wb.freeze("stem")
    wb.prune("fc", amount=0.5)
    comments = " ".join(line for line in assert_repeats(wb, convnet()).splitlines() if line.startswith("#"))
    assert "running statistics of 'stem.1'" in comments
    assert "mask on 'fc.weight'" in comments
    wb.freeze()
    with pytest.raises(WorkbenchError, match="Nothing in the model is trainable"):
        wb.groups_code()
