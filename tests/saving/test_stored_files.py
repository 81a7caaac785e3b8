"""data/stored-v1 has one of each kind of file that the first release wrote, with the outputs of its model.

None of it may be written again: what users have stored does not change either.
"""

import pickletools
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import workbench
from tests.saving.stored_model import TOKENS, Net, build
from workbench import surgery
from workbench.base.moved_classes import MOVED

DATA = Path(__file__).parent / "data" / "stored-v1"
OUTPUTS = torch.load(DATA / "outputs.pth") | torch.load(DATA / "more-outputs.pth")
EDITED = sorted(OUTPUTS.keys() - {"run"})


@pytest.fixture
def unpickle(monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "Net", Net, raising=False)
    return lambda name: torch.load(DATA / f"{name}.pickle", weights_only=False)


def step(model, optimizer):
    optimizer.zero_grad()
    model(TOKENS).square().sum().backward()
    optimizer.step()


@pytest.mark.parametrize("name", EDITED)
def test_a_saved_model_restores(name):
    torch.testing.assert_close(workbench.restore(DATA / name, build())(TOKENS), OUTPUTS[name])


@pytest.mark.parametrize("name", EDITED)
def test_a_recipe_repeats_its_edits(name):
    wb = workbench.Workbench(build(), TOKENS)
    wb.apply(DATA / f"{name}.yaml")
    torch.testing.assert_close(wb.model(TOKENS), OUTPUTS[name])


@pytest.mark.parametrize("name", EDITED)
def test_a_pickled_model_runs_and_can_be_edited_and_pickled_again(name, unpickle, tmp_path):
    model = unpickle(name)
    torch.testing.assert_close(model(TOKENS), OUTPUTS[name])
    surgery.finalize(model)
    torch.save(model, tmp_path / "again")
    torch.testing.assert_close(torch.load(tmp_path / "again", weights_only=False)(TOKENS), OUTPUTS[name])


@pytest.mark.parametrize("source", ["pickle", "saved", "streamed"])
def test_masks_still_hold(source, unpickle):
    folder = DATA / ("masks" if source == "saved" else "streamed")
    model = unpickle("masks") if source == "pickle" else workbench.restore(folder, build())
    step(model, torch.optim.SGD(model.parameters(), 0.1))
    assert (model.blocks[0][0].weight == 0).sum() == 64


@pytest.mark.parametrize("source", ["pickle", "saved"])
def test_frozen_rows_and_statistics_still_hold(source, unpickle):
    model = unpickle("masks") if source == "pickle" else workbench.restore(DATA / "masks", build())
    rows, mean = model.embed.weight.detach().clone(), model.norm.running_mean.clone()
    step(model.train(), torch.optim.SGD(model.parameters(), 0.1))
    assert (model.embed.weight == rows).all(1).tolist() == [True] * 2 + [False] * 10
    assert torch.equal(model.norm.running_mean, mean)


def test_pickled_hooks_still_work(unpickle):
    assert unpickle("features")(TOKENS)[0].shape == (2, 6, 8)
    half = unpickle("half")
    assert (half.head.weight.dtype, half(TOKENS).dtype) == (torch.bfloat16, torch.float32)
    assert callable(unpickle("saves_copies").save_pretrained)


@pytest.mark.parametrize("name", ["run.pth", "sharded-run"])
def test_a_training_run_resumes(name):
    wb = workbench.Workbench(build(), TOKENS)
    wb.prune("blocks", amount=0.5)
    optimizer = torch.optim.AdamW(wb.param_groups())
    workbench.resume(DATA / name, wb.model, optimizer=optimizer)
    step(wb.model, optimizer)
    torch.testing.assert_close(wb.model(TOKENS), OUTPUTS["run"])


def test_a_pickle_opens_in_a_program_that_has_not_imported_the_package():
    script = (
        "import sys, torch; from tests.saving.stored_model import Net; assert 'workbench' not in sys.modules; "
        f"torch.load({str(DATA / 'lora.pickle')!r}, weights_only=False)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True)


def test_the_table_of_moved_classes_has_only_what_these_pickles_name():
    named = set()
    for path in DATA.glob("*.pickle"):
        with zipfile.ZipFile(path) as archive:
            code = archive.read(f"{path.stem}/data.pkl")
        named |= {name.replace(" ", ".") for op, name, _ in pickletools.genops(code) if op.name == "GLOBAL"}
    assert MOVED.keys() <= named
