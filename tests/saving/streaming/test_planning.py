import json

import numpy as np
import pytest
import torch
from torch import nn
from transformers import LlamaForCausalLM

import workbench
from tests.saving.streaming.reading import assert_same_bits, read_folder
from workbench import Workbench, WorkbenchError, apply_to_checkpoint
from workbench.checkpoints.datafile import Blob
from workbench.views import outline
from workbench.widgets.panels.prune import PrunePanel
from workbench.widgets.panels.weights import WeightsPanel


def weightless(source):
    with torch.device("meta"):
        return LlamaForCausalLM(LlamaForCausalLM.config_class.from_pretrained(source)).eval()


@pytest.fixture
def bytes_read(monkeypatch):
    sizes, stream, gather = [], Blob.stream, Blob.gather
    monkeypatch.setattr(Blob, "gather", lambda blob, parts: sizes.append(len(data := gather(blob, parts))) or data)
    monkeypatch.setattr(Blob, "stream", lambda blob, at, size, step: sizes.append(size) or stream(blob, at, size, step))
    return sizes


def test_a_model_with_no_weights_at_all_can_be_planned_on(llama, tmp_path):
    model, inputs, source = llama
    inputs["attention_mask"] = torch.tensor([[1] * 6, [0] * 2 + [1] * 4])
    planned, real = Workbench(weightless(source), inputs), Workbench(model, inputs)
    for wb in (planned, real):
        wb.freeze("model.embed_tokens")
        wb.set_rates(lr=1e-3, layer_decay=0.5)
        wb.remove("model.layers.0")
    columns = ["type", "parameters", "trainable", "lr", "shapes", "output_shape", "macs"]
    assert planned.layers()[columns].equals(real.layers()[columns])
    assert planned.group_table().equals(real.group_table())
    assert list(planned.channel_groups()) == list(real.channel_groups())
    assert not planned.check()
    with pytest.raises(WorkbenchError, match="weights="):
        planned.prune(amount=0.5)
    apply_to_checkpoint(planned.recipe, source, tmp_path / "out")
    assert_same_bits(read_folder(tmp_path / "out"), model.state_dict())
    assert "by position" in repr(planned.slim("model.layers.0.mlp", 0.5))


def test_a_paired_model_makes_the_choices_of_the_real_one(llama, tmp_path, bytes_read):
    model, inputs, source = llama
    planned, real = Workbench(weightless(source), inputs, weights=source), Workbench(model, inputs)
    for wb in (planned, real):
        wb.prune(amount=0.4, scope="global")
        wb.remove("model.layers.1")
        assert not bytes_read
    for wb in (planned, real):
        wb.slim(amount=0.5, scores="magnitude")
        wb.slim(amount=0.5, only="MLP units")
        wb.undo()
        wb.prune(amount=0.9, dry_run=True)
        wb.prune("model.layers.0", pattern="1:4")
        assert len(wb.release_masks("model.layers.1.mlp").changed) == 3
    assert planned.sparsity()["zeros"].equals(real.sparsity()["zeros"])
    assert all(parameter.is_meta for parameter in planned.model.parameters())
    apply_to_checkpoint(planned.recipe, source, tmp_path / "applied")
    assert_same_bits(read_folder(tmp_path / "applied"), model.state_dict())

    planned.save(tmp_path / "saved")
    assert_same_bits(read_folder(tmp_path / "saved"), model.state_dict())
    assert json.loads((tmp_path / "saved" / "config.json").read_text())["intermediate_size"] == 24
    while planned.can_undo:
        planned.undo()
    planned.save(tmp_path / "undone")
    assert_same_bits(read_folder(tmp_path / "undone"), read_folder(source))


class LooksAtValues(nn.Module):
    def __init__(self, stale=False):
        super().__init__()
        self.layer, self.stale = nn.Linear(4, 4), stale

    def forward(self, x, mask):
        padded = torch.zeros(5, device=x.device)
        view = padded[1:]
        padded[2:] += 1
        if self.stale:
            padded[1:] += self.layer.bias
        return self.layer(x[mask])[:, : int(view[[0, 1, 2]].sum() + torch.tensor(1, device=x.device))].repeat(
            len(mask.tolist()), 1
        )


def test_code_that_looks_at_its_inputs_runs_without_weights_but_never_on_made_up_values():
    inputs = torch.ones(3, 4), torch.tensor([True, False, True])
    assert Workbench(LooksAtValues().to("meta"), inputs).layers()["output_shape"][""] == LooksAtValues()(*inputs).shape
    with pytest.raises(WorkbenchError, match="depends on the weights"):
        Workbench(LooksAtValues(stale=True).to("meta"), inputs)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(1024, 1024), nn.BatchNorm1d(1024), nn.ReLU(), nn.Linear(1024, 512))


def test_a_new_head_is_saved_with_the_values_that_it_would_have_in_memory(tmp_path):
    model = network()
    torch.save({f"module.{name}": tensor for name, tensor in model.state_dict().items()}, tmp_path / "source.pth")
    planned = Workbench(network().to("meta"), weights=tmp_path / "source.pth")
    for wb in (planned, Workbench(model)):
        wb.replace_head(3, seed=1)
    planned.save(tmp_path / "out")
    assert_same_bits(workbench.restore(tmp_path / "out", network()).state_dict(), model.state_dict())

    planned.replace("0", nn.Linear(1024, 1024))
    with pytest.raises(WorkbenchError, match=r"'0\.weight' and '0\.bias' cannot be worked out"):
        planned.save(tmp_path / "other")


def test_views_of_a_large_checkpoint_read_only_a_sample_and_say_so(tmp_path, monkeypatch, bytes_read):
    monkeypatch.setattr(outline, "SAMPLED_ABOVE", 1000)
    torch.save(network().state_dict(), tmp_path / "source.pth")
    planned, real = Workbench(network().to("meta"), weights=tmp_path / "source.pth"), Workbench(network())
    for wb in (planned, real):
        wb.prune("3", pattern="2:4")
        wb.prune(amount=0.6, scope="global")
    for panel in (WeightsPanel, PrunePanel):
        assert "histogram" in json.dumps(list(panel(planned).draw()), default=str)
    assert "sample" in json.dumps(list(WeightsPanel(planned).draw()), default=str)
    assert "sample" in planned.plot_weights("0").axes[0].get_ylabel()
    np.testing.assert_allclose(planned.layers()["sparsity"], real.layers()["sparsity"], atol=0.02)
    assert sum(bytes_read) < (tmp_path / "source.pth").stat().st_size / 4
    assert planned.sparsity()["zeros"].equals(real.sparsity()["zeros"])


def test_weights_that_do_not_belong_are_refused(tmp_path):
    torch.save(network()[:2].state_dict(), tmp_path / "part.pth")
    with pytest.raises(WorkbenchError, match=r"Missing from the checkpoint: '3\.weight'"):
        Workbench(network().to("meta"), weights=tmp_path / "part.pth")
    with pytest.raises(WorkbenchError, match=r"wb\.load"):
        Workbench(network()[:2], weights=tmp_path / "part.pth")
