"""A taste of `benchmarks.fuzz`."""

from contextlib import suppress

import pytest

from tests.fuzzing.subjects import SUBJECTS, Fuzzer
from workbench import WorkbenchError

ONCE_FAILED = {"adapter": [648], "saved_recipe": [776], "our_run": [46]}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SUBJECTS)
def test_a_damaged_file_is_read_or_refused(name, tmp_path):
    fuzzer, unclear = Fuzzer(name, tmp_path), {}
    for seed in (*range(12), *ONCE_FAILED.get(name, ())):
        fuzzer.damage(seed)
        try:
            with suppress(WorkbenchError):
                fuzzer.use()
        except Exception as error:
            unclear[seed] = error
    assert unclear == {}
