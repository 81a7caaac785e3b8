"""Compares `average_bits` with the same bits in every layer, by the size of the folder and its perplexity.

python -m benchmarks.bit_budget DATA, where the folder has wikitext2_valid.txt and wikitext2_test.txt.
"""

import argparse
import tempfile
import time
from pathlib import Path

from transformers import AutoModelForCausalLM

from benchmarks.quality_tasks import language
from workbench import Workbench
from workbench.saving.pretrained.saving import save_pretrained


def handed_off(task):
    with tempfile.TemporaryDirectory() as folder:
        report = save_pretrained(task.model, folder, inputs={"input_ids": task.inputs["input_ids"][:, :32]})
        size = sum(file.stat().st_size for file in Path(folder).glob("*.safetensors"))
        perplexity = task.score(AutoModelForCausalLM.from_pretrained(folder))
    return f"perplexity {perplexity:.2f}, {size / 1e6:.1f} MB, relative error on loading {report.error:.0e}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--bits", type=int, nargs="+", default=[4])
    parser.add_argument("--methods", nargs="+", default=["round", "gptq"])
    options = parser.parse_args()
    task = language(options.folder, "cpu", options.model, count=32)
    wb = Workbench(task.model)
    wb.calibrate(task.batches)
    print(f"unedited: perplexity {task.score(wb.model):.2f}", flush=True)
    for method in options.methods:
        for bits in options.bits:
            for option in ("bits", "average_bits"):
                start = time.process_time()
                report = wb.quantize(**{option: bits}, group_size=64, method=method)
                seconds, spread = time.process_time() - start, [n for n in report.notes if n.startswith("Bits")]
                print(f"{method}, {option}={bits}: {seconds:.0f} CPU s, {handed_off(task)}.", *spread, flush=True)
                wb.undo()


if __name__ == "__main__":
    main()
