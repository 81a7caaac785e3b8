import numpy as np
import pytest
from torch import nn

import workbench


@pytest.mark.parametrize("kind", [np.random.MT19937, np.random.PCG64, np.random.Philox, np.random.SFC64])
def test_numpy_draws_the_same_after_a_resume_whatever_its_bit_generator(kind, tmp_path):
    usual = np.random.get_bit_generator()
    np.random.set_bit_generator(kind(0))
    try:
        workbench.save_checkpoint(tmp_path / "run.pth", model := nn.Linear(2, 2))
        wanted = np.random.rand(3).tolist()
        workbench.resume(tmp_path / "run.pth", model)
        assert np.random.rand(3).tolist() == wanted
    finally:
        np.random.set_bit_generator(usual)
