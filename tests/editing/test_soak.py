"""A taste of `benchmarks.random_edits`."""

import pytest

from tests.editing.soak import SUBJECTS, Soak
from tests.interrupting import MARKS

pytestmark = MARKS


@pytest.mark.parametrize("name", SUBJECTS)
def test_edits_between_training_steps_and_interrupts(name):
    counts = Soak(SUBJECTS[name], seed=7).run(10)
    assert counts["edits"] == 10
    assert counts["training steps"]
