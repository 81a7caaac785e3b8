import pytest
from safetensors.torch import save_file

import workbench
from tests.models import mlp
from workbench import Workbench, WorkbenchError


@pytest.fixture
def saved(tmp_path):
    wb = Workbench(mlp())
    wb.prune(amount=0.5)
    wb.save(tmp_path / "saved")
    return tmp_path / "saved"


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    "read",
    [
        lambda folder: Workbench(mlp()).load(folder),
        lambda folder: dict(workbench.open_checkpoint(folder)),
        lambda folder: workbench.diff(folder, mlp()),
        lambda folder: workbench.convert_checkpoint(folder, folder.with_name("out")),
        lambda folder: Workbench(mlp().to("meta"), weights=folder).save(folder.with_name("out")),
    ],
)
def test_every_reader_notices_a_flipped_bit_in_a_saved_model(saved, read, streamed):
    if streamed:
        saved = workbench.apply_to_checkpoint({"version": 1, "steps": []}, saved, saved.with_name("stream")).path
    [file] = saved.glob("model*.safetensors")
    data = bytearray(file.read_bytes())
    data[-4] ^= 1
    file.write_bytes(data)
    with pytest.raises(WorkbenchError, match="does not match its checksums"):
        read(saved)


def test_weights_that_another_program_put_there_are_read(saved):
    save_file((model := mlp()).state_dict(), saved / "model.safetensors")
    assert workbench.diff(saved, model).identical


def test_masks_do_not_stand_in_for_missing_weights(saved):
    (saved / "model.safetensors").unlink()
    with pytest.raises(WorkbenchError, match="holds no checkpoint"):
        workbench.open_checkpoint(saved)
