"""Finding the weights among the rest of a checkpoint."""

from collections import namedtuple

import pytest
import torch
from torch import nn

from workbench import WorkbenchError, open_checkpoint


def weights(value, prefix=""):
    return {f"{prefix}fc.weight": torch.full((2, 2), value), f"{prefix}fc.bias": torch.full((2,), value)}


def reopened(tmp_path, content, **options):
    torch.save(content, tmp_path / "w.pth")
    return open_checkpoint(tmp_path / "w.pth", **options)


def which(checkpoint):
    assert list(checkpoint) == ["fc.weight", "fc.bias"]
    return checkpoint["fc.bias"][0].item()


@pytest.mark.parametrize("key", ["state_dict", "model", "module", "model_state_dict", "net", "anything_else"])
def test_weights_are_found_under_a_key_and_the_rest_is_extras(tmp_path, key):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    rest = {"epoch": 3, "loss": torch.tensor(0.5), "adam": optimizer.state_dict(), "rng": torch.get_rng_state()}
    checkpoint = reopened(tmp_path, {**rest, key: weights(1.0)})
    assert (which(checkpoint), checkpoint.key, list(checkpoint.extras)) == (1.0, key, list(rest))
    fresh = torch.optim.Adam(model.parameters())
    fresh.load_state_dict(checkpoint.extras["adam"])
    assert torch.equal(fresh.state[model.weight]["exp_avg"], optimizer.state[model.weight]["exp_avg"])


@pytest.mark.parametrize("key", ["state_dict_ema", "model_ema", "ema"])
def test_averaged_weights_are_preferred_only_when_asked_for_and_present(tmp_path, key):
    content = {key: weights(2.0, "module."), "model": weights(1.0)}
    assert which(reopened(tmp_path, content)) == 1.0
    averaged = reopened(tmp_path, content, ema=True)
    assert (which(averaged), averaged.is_ema, averaged.other_keys) == (2.0, True, ["model"])
    absent = reopened(tmp_path, content | {key: None}, ema=True)
    assert (which(absent), absent.is_ema) == (1.0, False)


def test_averaged_weights_inside_one_flat_state_dict(tmp_path):
    assert which(reopened(tmp_path, {"state_dict": weights(1.0, "model.") | weights(2.0, "model_ema.")}, ema=True)) == 2


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module.module."])
def test_wrapper_prefixes_are_stripped(tmp_path, prefix):
    assert which(reopened(tmp_path, weights(1.0, prefix))) == 1.0


def test_ordinary_layers_called_module_or_model_keep_their_names(tmp_path):
    content = weights(1.0, "module.") | weights(1.0, "model.")
    assert list(reopened(tmp_path, content)) == list(content)
    nested = {"params": {"model": weights(1.0), "head": {"w": torch.ones(1)}}}
    assert list(reopened(tmp_path, nested)) == ["model.fc.weight", "model.fc.bias", "head.w"]


def test_several_networks_are_all_listed_until_one_is_named(tmp_path):
    content = {"student": weights(1.0), "teacher": weights(2.0), "epoch": 1}
    assert len(reopened(tmp_path, content)) == 4
    assert which(reopened(tmp_path, content, key="teacher")) == 2.0
    with pytest.raises(WorkbenchError, match="Use key='student' or 'teacher'"):
        reopened(tmp_path, content, key="techer")


def test_a_lone_tensor_and_a_list(tmp_path):
    assert list(reopened(tmp_path, torch.ones(2))) == ["tensor"]
    assert list(reopened(tmp_path, [torch.ones(2), torch.ones(3)])) == ["0", "1"]


def test_an_unknown_name_is_a_key_error_that_offers_the_nearest(tmp_path):
    checkpoint = reopened(tmp_path, {"model": weights(1.0), "epoch": 2})
    with pytest.raises(KeyError, match=r"Did you mean 'fc\.weight'"):
        checkpoint["fc.wieght"]
    with pytest.raises(WorkbenchError, match=r"\.extras\['epoch'\]"):
        checkpoint["epoch"]
    assert checkpoint.get("epoch") is None


def test_a_tied_tensor_counts_once(tmp_path):
    tied = torch.ones(10, 4)
    checkpoint = reopened(tmp_path, {"embed": tied, "head": tied, "bias": torch.ones(4).half()})
    assert (checkpoint.numel, checkpoint.nbytes, checkpoint.shared) == (44, 168, [["embed", "head"]])


def test_text_in_extras_stays_text_in_html(tmp_path):
    page = reopened(tmp_path, {"model": weights(1.0), "<i>": {"<script>": "<img src=x>"}}).extras._repr_html_()
    assert "&lt;img" in page
    assert not any(tag in page for tag in ("<i>", "<script", "<img"))


Run = namedtuple("Run", "epoch weights teacher")


@pytest.mark.parametrize("protocol", [2, 4])
def test_weights_are_found_in_a_named_tuple(tmp_path, protocol):
    torch.save(Run(3, weights(1.0), None), tmp_path / "w.pth", pickle_protocol=protocol)
    checkpoint = open_checkpoint(tmp_path / "w.pth")
    assert (which(checkpoint), checkpoint.key, checkpoint.extras[0]) == (1.0, "1", 3)


def test_a_field_of_a_named_tuple_is_chosen_by_its_number(tmp_path):
    content = {"run": Run(3, weights(1.0), weights(2.0)), "loss": torch.tensor(0.5)}
    assert which(reopened(tmp_path, content, key="run.2")) == 2.0


def test_a_named_tuple_beside_the_weights_stays_an_extra(tmp_path):
    checkpoint = reopened(tmp_path, {"student": weights(1.0), "run": Run(3, torch.ones(2), None)})
    assert (which(checkpoint), list(checkpoint.extras)) == (1.0, ["run"])
