"""A taste of `benchmarks.random_edits`."""

import pytest

from tests.editing.soak import SUBJECTS, Soak
from tests.interrupting import MARKS

pytestmark = MARKS


@pytest.mark.parametrize("name", SUBJECTS)
def test_edits_between_training_steps_and_interrupts(name):
    soak = Soak(SUBJECTS[name], seed=7)
    assert soak.run(10)["edits"] == 10
    soak.train()  # the draws may have held no step
