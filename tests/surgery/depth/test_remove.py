import copy

import pytest
import torch
from torch import nn

import workbench
from tests.analysis.channels import architectures, oracle
from tests.analysis.channels.networks import Net
from tests.zoo import ZOO
from workbench import Workbench, WorkbenchError
from workbench.surgery.depth.removing import remove


def without(model, *paths):
    """A copy in which these blocks hand on their input."""
    model = copy.deepcopy(model)
    for path in paths:
        model.get_submodule(path).register_forward_hook(
            lambda _, args, output: (args[0], *output[1:]) if isinstance(output, tuple) else args[0]
        )
    return model


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma3"])
def test_the_middle_block_of_a_decoder_goes_and_everything_follows(name, tmp_path):
    kinds = ["sliding_attention", "sliding_attention", "full_attention"]
    options = {} if name == "llama" else {"layer_types": kinds, "sliding_window": 4, "use_sliding_window": True}
    model, inputs = architectures.from_transformers(name, num_hidden_layers=3, **options)
    original, wb = copy.deepcopy(model), Workbench(model, inputs)
    report = wb.remove("model.layers.1")
    assert report.result["renamed"] == {"model.layers.2": "model.layers.1"}
    assert [block.self_attn.layer_idx for block in model.model.layers] == [0, 1]
    assert model.config.num_hidden_layers == 2
    assert name == "llama" or model.config.layer_types == ["sliding_attention", "full_attention"]

    expected = oracle.generated(without(original, "model.layers.1"), inputs["input_ids"])
    copy.deepcopy(model).save_pretrained(tmp_path)
    for twin in (model, type(model).from_pretrained(tmp_path)):
        for use_cache in (True, False):
            actual = oracle.generated(twin, inputs["input_ids"], use_cache=use_cache)
            torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    wb.undo()
    assert oracle.state(model) == oracle.state(original)


@pytest.mark.parametrize(
    ("name", "paths"),
    [
        ("tv_resnet18", ["layer1.0", "layer3.1"]),
        ("tv_vit", ["encoder.layers.encoder_layer_0"]),
        ("hf_gpt2", ["transformer.h.0", "transformer.h.1"]),
        ("hf_bert", ["bert.encoder.layer.1"]),
        ("hf_whisper", ["model.encoder.layers.0", "model.decoder.layers.0"]),
    ],
)
def test_the_model_equals_one_that_skips_the_blocks_and_is_restored(name, paths, tmp_path):
    model, inputs = ZOO[name]()
    original, wb = copy.deepcopy(model), Workbench(model, inputs)
    assert "equals the model with those blocks bypassed" in wb.remove(paths).summary
    assert oracle.size(model) == oracle.size(original) - sum(oracle.size(original.get_submodule(p)) for p in paths)
    assert oracle.distance(model, without(original, *paths), oracle.other_inputs(inputs)) < 1e-5
    wb.save(tmp_path)
    assert oracle.state(workbench.restore(tmp_path, original)) == oracle.state(model)


@pytest.mark.parametrize(
    ("name", "target", "message"),
    [
        ("tv_resnet18", "layer2.0", "another shape than its input"),
        ("hf_t5", "encoder.block.0", "something that it computes"),  # the position bias of all the others
        ("hf_llama", "model.layers", "only holds blocks"),
        ("hf_llama", ["model.layers.0", "model.layers.1", "model.layers.2"], "every block|only holds blocks"),
        ("hf_llama", "lm_head.weight", "is a tensor"),
        ("hf_llama", "model.layers.3", "No layer matches"),
    ],
)
def test_a_block_that_cannot_go_is_explained(name, target, message):
    model, inputs = ZOO[name]()
    before = oracle.state(model)
    with pytest.raises(WorkbenchError, match=message):
        Workbench(model, inputs).remove(target)
    assert oracle.state(model) == before


def test_a_count_and_a_list_with_an_entry_for_each_block_follow():
    def run(net, x):
        for position in range(net.depth):
            x = x + net.gains[position] * net.blocks[position](x)
        return x

    blocks = [nn.Linear(4, 4) for _ in range(3)]
    model, x = Net(run, blocks=nn.ModuleList(blocks), depth=3, gains=[1.0, 2.0, 3.0]), torch.randn(2, 4)
    remove(model, "blocks.1", x)
    hidden = x + blocks[0](x)
    torch.testing.assert_close(model(x), hidden + 3 * blocks[2](hidden))


def test_a_layer_that_is_called_by_name_becomes_an_identity():
    model = Net(lambda net, x: net.b(net.a(x)), a=nn.Linear(4, 4), b=nn.Linear(4, 2))
    assert "nn.Identity stands in" in str(remove(model, "a"))
    assert list(model.state_dict()) == ["b.weight", "b.bias"]


def test_an_attached_optimizer_and_hand_picked_groups_follow():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
    wb, last = Workbench(model, torch.randn(2, 4)), model[2].weight
    wb.set_rates(lr=0.1)
    wb.group("2", name="last", lr=0.5)
    wb.attach(optimizer := torch.optim.SGD(wb.param_groups()))
    wb.remove("1")
    rates = {id(parameter): group["lr"] for group in optimizer.param_groups for parameter in group["params"]}
    assert rates.keys() == set(map(id, model.parameters()))
    assert rates[id(last)] == 0.5
