"""A model that was made in inference mode, and is edited there, comes out like any other."""

import pytest
import torch

from tests.analysis.calibration.test_devices import EDITS, loss
from tests.calibrated_models import calibrated, cnn, state, transformer


@pytest.mark.parametrize("make", [cnn, transformer])
@pytest.mark.parametrize("name", ["wanda", "best", "taylor", "slim"])
def test_calibrated_edits_give_the_same_weights(make, name):
    (model, batches), found = make(), []
    for mode in (False, True):
        with torch.inference_mode(mode):
            EDITS[name](wb := calibrated(model, batches, loss=loss))
        found.append(state(wb.model))
    torch.testing.assert_close(*found)
