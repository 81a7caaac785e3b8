"""Compares `average_bits` with the same bits in every layer, by perplexity on WikiText-2.

python -m benchmarks.bit_budget DATA, where the folder has wikitext2_valid.txt and wikitext2_test.txt.
"""

import argparse
import time
from pathlib import Path

from benchmarks.quality_tasks import language
from workbench import Workbench


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--bits", type=int, nargs="+", default=[3, 4])
    parser.add_argument("--methods", nargs="+", default=["round", "gptq"])
    options = parser.parse_args()
    task = language(options.folder, "cpu", options.model, count=32)
    wb = Workbench(task.model)
    wb.calibrate(task.batches)
    print(f"unedited: {task.score(wb.model):.2f}", flush=True)
    for method in options.methods:
        for bits in options.bits:
            for option in ("bits", "average_bits"):
                start = time.process_time()
                report = wb.quantize(**{option: bits}, group_size=64, method=method)
                seconds, spread = time.process_time() - start, [n for n in report.notes if n.startswith("Bits")]
                print(f"{method}, {option}={bits}: {task.score(wb.model):.2f} in {seconds:.0f} s", *spread, flush=True)
                wb.undo()


if __name__ == "__main__":
    main()
