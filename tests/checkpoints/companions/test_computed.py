"""Weights that a layer computes from several tensors read as what the layer computes."""

import copy

import peft
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import parametrizations

from workbench import Workbench, WorkbenchError, open_checkpoint
from workbench.checkpoints.reader import weights_for

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*:FutureWarning")


def values_for(source, model, dropped=()):
    tensors = weights_for(open_checkpoint(source), model.state_dict(), dropped).tensors
    return {name: tensor.values() for name, tensor in tensors.items()}


@pytest.mark.parametrize("kind", [nn.Conv1d, nn.ConvTranspose1d])
@pytest.mark.parametrize(
    "wrap",
    [
        nn.utils.weight_norm,
        lambda layer: nn.utils.weight_norm(layer, dim=None),
        lambda layer: parametrizations.weight_norm(layer, dim=2),
        nn.utils.spectral_norm,
        parametrizations.spectral_norm,
    ],
)
def test_a_plain_layer_with_the_weights_that_were_read_computes_the_same(kind, wrap):
    torch.manual_seed(0)
    source, plain, inputs = wrap(kind(6, 6, 3)), kind(6, 6, 3), torch.randn(2, 6, 5)
    for parameter in source.parameters():
        parameter.data *= torch.rand_like(parameter) + 0.5
    source(inputs)  # a step of power iteration
    plain.load_state_dict(values_for(source.state_dict(), plain))
    torch.testing.assert_close(plain(inputs), source.eval()(inputs))


def test_the_two_forms_of_weight_norm_stand_for_each_other():
    old, new = nn.utils.weight_norm(nn.Linear(3, 4)), parametrizations.weight_norm(nn.Linear(3, 4))
    old.load_state_dict(values_for(new, old))
    assert torch.equal(old(torch.ones(3)), new(torch.ones(3)))


def test_any_other_parametrization_is_read_only_into_a_model_that_has_it():
    source = parametrizations.orthogonal(nn.Linear(3, 3))
    with pytest.raises(WorkbenchError, match="remove_parametrizations"):
        values_for(source, nn.Linear(3, 3))
    assert list(values_for(source, source)) == list(source.state_dict())


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 4), nn.Linear(4, 2))


def tuned(**options):
    config = peft.LoraConfig(r=2, lora_alpha=5, target_modules=["0", "1"], init_lora_weights=False, **options)
    return peft.get_peft_model(network(), config)


def unprefixed(values):
    return {name.removeprefix("base_model.model."): tensor for name, tensor in values.items()}


@pytest.mark.parametrize("options", [{}, {"use_rslora": True}, {"modules_to_save": ["2"]}])
def test_peft_factors_are_merged_as_peft_merges_them(tmp_path, options):
    model = tuned(**options)
    for parameter in model.parameters():
        parameter.data += 0.1 * parameter.requires_grad
    model.peft_config["default"].save_pretrained(tmp_path)
    safetensors.torch.save_file(model.state_dict(), tmp_path / "model.safetensors")
    expected = copy.deepcopy(model).merge_and_unload().state_dict()
    for source in model, tmp_path:
        torch.testing.assert_close(unprefixed(values_for(source, network())), dict(expected))


def test_our_own_factors_are_merged_from_a_live_model():
    model = network()
    Workbench(model).add_lora("1", rank=2, alpha=5)
    nn.init.normal_(model[1].lora.B)
    plain, ids = network(), torch.arange(7)
    plain.load_state_dict(values_for(nn.DataParallel(model), plain))
    torch.testing.assert_close(plain(ids), model(ids))


def test_a_base_weight_is_not_read_without_its_adapter_unless_that_is_dropped():
    state = tuned().state_dict()
    with pytest.raises(WorkbenchError, match="does not record its alpha"):
        values_for(state, network())
    with pytest.raises(WorkbenchError, match="Drop all of them, or none"):
        values_for(state, network(), [name for name in state if "lora_A" in name])
    found = values_for(state, network(), [name for name in state if "lora" in name])
    torch.testing.assert_close(unprefixed(found), dict(network().state_dict()))


def test_an_adapter_folder_fits_a_peft_model_and_is_called_an_adapter_otherwise(tmp_path):
    model = tuned()
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    expected = {name: tensor for name, tensor in model.state_dict().items() if "lora" in name}
    torch.testing.assert_close(values_for(tmp_path, model), expected)
    with pytest.raises(WorkbenchError, match="only a LoRA adapter's update"):
        values_for(tmp_path, network())


def test_the_axis_of_a_spectral_norm_is_read_from_its_vectors_and_never_guessed():
    normed, plain = nn.utils.spectral_norm(nn.ConvTranspose1d(16, 16, 3)), nn.ConvTranspose1d(16, 16, 3)
    signal = torch.randn(1, 16, 5)
    with pytest.raises(WorkbenchError, match="whether it is transposed"):
        Workbench(plain).load(normed.state_dict())
    for _ in range(5):
        normed(signal)
    Workbench(plain).load(normed.state_dict())
    torch.testing.assert_close(plain(signal), normed.eval()(signal))
