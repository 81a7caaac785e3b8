"""A varied part of the table of models and edits. `python -m benchmarks.model_table` runs all of it."""

import dataclasses
import zlib

import pytest

from tests.table import published
from tests.table.cell import REFUSED, WORKS, Outcome, run_cell
from tests.table.columns import COLUMNS, Column
from tests.table.rows import ROWS
from workbench import WorkbenchError
from workbench.surgery.edit import EDITS

PUBLISHED = published.read()
UPDATE = "Run `python -m benchmarks.model_table --edits NAME` to update docs/models.md."


def sample():
    """Two edited models and one other outcome for each edit, and an edit of each model. A new column moves little."""
    cells = [cell for cell in PUBLISHED if cell[0] in ROWS and cell[1] in COLUMNS]
    cells.sort(key=lambda cell: zlib.crc32(" ".join(cell).encode()))
    edited = [cell for cell in cells if not PUBLISHED[cell].reason]
    chosen = {next(cell for cell in edited if cell[0] == model) for model in {model for model, _ in edited}}
    for edit in COLUMNS:
        chosen |= set([cell for cell in edited if cell[1] == edit][:2])
        chosen |= set([cell for cell in cells if cell[1] == edit and PUBLISHED[cell].reason][:1])
    return sorted(chosen)


def test_every_edit_has_a_column():
    built_in = {kind for kind, edit in EDITS.items() if edit.__module__.startswith("workbench.")}
    assert {column.kind for column in COLUMNS.values()} == built_in, "See 'Adding an edit' in docs/architecture.md."


def test_every_cell_is_published_and_every_edit_works_somewhere():
    assert set(PUBLISHED) == {(model, edit) for model in ROWS for edit in COLUMNS}, UPDATE
    assert {edit for (_, edit), outcome in PUBLISHED.items() if not outcome.reason} == set(COLUMNS)


@pytest.mark.parametrize(("model", "edit"), sample())
def test_a_cell_is_as_published(model, edit):
    outcome = run_cell(ROWS[model], COLUMNS[edit])
    assert outcome.status == PUBLISHED[model, edit].status, f"{outcome.reason} If that is meant: {UPDATE}"


def test_the_page_gives_back_what_was_written(tmp_path, monkeypatch):
    monkeypatch.setattr(published, "PAGE", tmp_path / "models.md")
    published.PAGE.touch()
    cells = {(model, "slim"): Outcome(WORKS) for model in ROWS} | {("T5", "slim"): Outcome(REFUSED, "No.")}
    published.write(cells := cells | {("T5", "freeze"): Outcome(WORKS)})
    assert published.read() == cells


def _refuses_late(wb, row):
    wb.freeze()
    raise WorkbenchError("No.")


def _goes_round_the_journal(wb, row):
    wb.model.up.bias.data += 1
    return wb.freeze("blocks")


@pytest.mark.parametrize(
    ("column", "fault"),
    [
        (Column("freeze", _refuses_late), "A refused edit changed"),
        (Column("freeze", _goes_round_the_journal), "Undo is not exact"),
        (dataclasses.replace(COLUMNS["prune"], edit=lambda wb, row: wb.prune(amount=0.01)), "did not do its work"),
        (dataclasses.replace(COLUMNS["prune"], keeps_output=True), "The output moved"),
    ],
)
def test_a_faulty_edit_fails_its_cell(column, fault):
    with pytest.raises(AssertionError, match=fault):
        run_cell(ROWS["Vocoder"], column)
