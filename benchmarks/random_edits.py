"""Random sequences of edits, with training steps, real interrupts, undo and redo between them.

    python -m benchmarks.random_edits [--edits 10000] [--seed 0] [--models convnet ...]

Each edit is undone and redone, or undone and interrupted, and the model, its optimizer and the process are compared
bit for bit. Each sequence ends with a copy, a pickle and a restore. A failure prints the seed and the steps.
"""

import argparse
import collections
import itertools
import signal
import sys
import time
import traceback

from tests.editing.soak import SUBJECTS, Soak
from workbench.surgery.edit import EDITS

LENGTH = 12


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--edits", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0, help="of the first sequence")
    parser.add_argument("--models", nargs="+", choices=SUBJECTS, default=["convnet"] * 4 + list(SUBJECTS))
    options = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    counts = collections.Counter(failures=0)
    for seed in itertools.count(options.seed):
        if counts["edits"] >= options.edits:
            break
        name = options.models[seed % len(options.models)]
        soak = Soak(SUBJECTS[name], seed)
        try:
            soak.run(LENGTH)
        except Exception:
            counts["failures"] += 1
            print(
                f"\n--models {name} --seed {seed}",
                *soak.log,
                traceback.format_exc(-6, chain=False),
                sep="\n",
                flush=True,
            )
        counts.update(soak.counts)
    print(*(f"{what}: {count:,}" for what, count in sorted(counts.items())), sep="\n")
    print(f"{time.process_time():.0f} CPU seconds")
    # `assemble` makes another model, and is no step of this one's history.
    if missed := sorted(kind for kind in EDITS.keys() - {"assemble"} if not counts[f"wb.{kind}"]):
        print("Never applied:", ", ".join(missed))
    sys.exit(bool(counts["failures"] or missed))


if __name__ == "__main__":
    main()
