import io

import pytest

from workbench.base import progress as module
from workbench.base.progress import one_bar, progress, reporting_to


def test_a_listener_is_told_of_steps_of_bytes_and_of_work_with_no_known_end():
    told = []
    with reporting_to(lambda *news: told.append(news)):
        with progress("Scanning", 4) as advance:
            advance()
        with progress("Writing", 4000, unit="B", done=1000) as advance:
            advance(2000)
        with progress("Downloading", None, unit="B") as advance:
            advance(5)
        with progress(None, 4) as advance:
            advance()
    assert told == [(0.25, "Scanning: 1 of 4."), (0.75, "Writing: 3.0 kB of 4.0 kB."), (None, "Downloading: 5 B.")]


def work():
    with one_bar("All", [("First", 1), ("Skipped", 1), ("Again", 1), ("Again", 1)]):
        for label in ("First", "Skipped: or so it reads", "Again", "Again"):
            with progress(label, 2) as advance:
                advance()
                advance()


def test_the_stages_of_long_work_make_one_share_that_ends_at_one():
    shares = []
    with reporting_to(lambda share, _: shares.append(share)):
        work()
    assert [8 * share for share in shares] == [1, 2, 2, 2, 5, 6, 7, 8]


@pytest.mark.parametrize("is_terminal", [True, False])
def test_only_a_terminal_gets_a_bar_and_only_one(is_terminal, monkeypatch):
    output = type("Output", (io.StringIO,), {"isatty": lambda self: is_terminal})()
    monkeypatch.setattr("sys.stderr", output)
    monkeypatch.setattr(module, "_QUIET_SECONDS", 0)
    monkeypatch.delenv("TQDM_DISABLE", raising=False)
    work()
    lines = [line for line in output.getvalue().split("\r") if line.strip()]
    assert bool(lines) == is_terminal
    assert all(line.startswith("All: ") and line.rstrip().endswith("left") for line in lines)
