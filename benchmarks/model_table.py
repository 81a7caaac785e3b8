"""Runs every edit on every model of tests/table, and writes the outcomes to docs/models.md.

    python -m benchmarks.model_table [--edits NAME ...] [--models NAME ...]

An edit is named by its column or its kind. Cells that are not run stay as published, and one that fails is taken out.
"""

import argparse
import sys
import time
import traceback

import transformers

from tests.table import published
from tests.table.cell import run_cell
from tests.table.columns import COLUMNS
from tests.table.rows import ROWS
from workbench.integrations.configs.building import quietly


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    names = sorted({*COLUMNS, *(column.kind for column in COLUMNS.values())})
    parser.add_argument("--edits", nargs="+", choices=names, default=names, metavar="NAME")
    parser.add_argument("--models", nargs="+", choices=ROWS, default=list(ROWS), metavar="NAME")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    cells, failed = published.read(), []
    for edit, column in COLUMNS.items():
        if edit not in options.edits and column.kind not in options.edits:
            continue
        start = time.process_time()
        for model in options.models:
            try:
                with quietly():
                    cells[model, edit] = run_cell(ROWS[model], column)
            except Exception:
                cells.pop((model, edit), None)
                failed.append(f"{edit} on {model}")
                print(f"FAILED: {failed[-1]}\n{traceback.format_exc()}")
        published.write(cells)
        print(f"{edit}: {time.process_time() - start:.1f} s of CPU", flush=True)
    sys.exit(f"Failed: {'; '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
