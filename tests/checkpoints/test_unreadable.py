"""What cannot be read is listed, and then nothing is called identical or finite."""

import pytest
import torch
from torch import nn

from workbench import Workbench, WorkbenchError, cli, convert_checkpoint, diff, open_checkpoint
from workbench.checkpoints import limits


class Wrapped(torch.Tensor):
    @staticmethod
    def __new__(cls, codes):
        made = torch.Tensor._make_wrapper_subclass(cls, codes.shape)
        made.codes = codes
        return made

    @classmethod
    def __torch_dispatch__(cls, *_, **__):
        raise NotImplementedError


class Compressed:
    def __init__(self, codes):
        self.codes = codes

    def __reduce__(self):
        return Compressed, (self.codes,)


def inspected(capsys, *arguments):
    cli.main(["inspect", *map(str, arguments)])
    return capsys.readouterr().out


@pytest.mark.parametrize("kind", [Wrapped, Compressed])
def test_a_tensor_of_an_unknown_class_is_listed_and_never_read(tmp_path, capsys, kind):
    for name in "ab":
        torch.save({"fc.weight": kind(torch.randn(2, 2)), "fc.bias": torch.ones(2)}, tmp_path / name)
    checkpoint = open_checkpoint(tmp_path / "a")
    assert (list(checkpoint), list(checkpoint.unreadable)) == (["fc.weight", "fc.bias"], ["fc.weight"])
    found = diff(tmp_path / "a", tmp_path / "b")
    assert (found.identical, found.unchanged, list(found.unreadable)) == (False, ["fc.bias"], ["fc.weight"])
    for use in lambda: checkpoint["fc.weight"], lambda: convert_checkpoint(checkpoint, tmp_path / "c"):
        with pytest.raises(WorkbenchError, match=rf"'fc\.weight': it is a .*{kind.__name__}"):
            use()
    assert list(convert_checkpoint(checkpoint, tmp_path / "c", drop="fc.weight")) == ["fc.bias"]
    text = inspected(capsys, tmp_path / "a")
    assert "1 unreadable" in text
    assert "no NaN" not in text


def test_a_custom_loader_is_not_handed_a_failed_download(tmp_path):
    (tmp_path / "w.h5").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(WorkbenchError, match="Git LFS pointer"):
        Workbench(nn.Linear(2, 2)).load(tmp_path / "w.h5", load_fn=lambda model, _: model.reset_parameters())


def test_zero3_placeholders_are_not_weights():
    saved = {"module": {name: torch.empty(0) for name in nn.Linear(2, 2).state_dict()}}
    assert list(open_checkpoint(saved).unreadable) == ["weight", "bias"]
    with pytest.raises(WorkbenchError, match="ZeRO-3"):
        diff(saved, saved)
    assert not open_checkpoint({"observer.min_val": torch.empty(0), "weight": torch.ones(2)}).unreadable


def test_nan_is_found_in_the_average_and_in_the_optimizer(tmp_path, capsys):
    good, bad = {"fc.weight": torch.ones(2)}, {"fc.weight": torch.tensor([1, torch.nan])}
    adam = {"param_groups": [], "state": {0: {"exp_avg": bad["fc.weight"]}}}
    for rest, place in ({"ema": bad}, "ema.fc.weight"), ({"optimizer": adam}, "optimizer.state.0.exp_avg"):
        torch.save({"model": good, **rest}, tmp_path / "w")
        text = inspected(capsys, tmp_path / "w")
        assert f"{place!r} (1 NaN)" in text
        assert "no NaN" not in text
    torch.save({"model": good, "ema": good, "best_loss": torch.tensor(torch.inf)}, tmp_path / "w")
    assert "no NaN or Inf" in inspected(capsys, tmp_path / "w")


@pytest.mark.parametrize("key", ["history", "anything"])
def test_the_limit_on_entries_holds_for_extras(tmp_path, monkeypatch, key):
    monkeypatch.setattr(limits, "ENTRIES", 1000)
    torch.save({"model": {"w": torch.ones(1)}, key: [list(range(600)), list(range(600))]}, tmp_path / "w")
    with pytest.raises(WorkbenchError, match="past the limit of 1,000 entries"):
        open_checkpoint(tmp_path / "w")
