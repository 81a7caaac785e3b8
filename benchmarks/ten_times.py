"""DistilBERT through shrink, distill, trim_vocabulary, int8 and export: accuracy, size and speed at each stage.

    python -m benchmarks.ten_times FOLDER [--seconds 600] [--keep-flops 0.15] [--threads 1] [--out model.onnx]

FOLDER is that of `benchmarks.quality`, with the reviews. Every stage sees only SST-2's training sentences, without
their labels. Accuracy is on the reviews that are in no part of SST-2.
"""

import argparse
import copy
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoTokenizer

from benchmarks import distillation, quality_tasks
from benchmarks.integer_onnx import DYNAMIC, Session, print_table, to_int8
from benchmarks.quality import calibrated


def row(name, model, task):
    """With a copy, as the next stage edits the model. It is timed at the end, in turn with the others."""
    score = task.score(model)
    print(f"{name}: {score:.2f}%, after {time.process_time():.0f} CPU seconds", flush=True)
    return name, copy.deepcopy(model) if isinstance(model, torch.nn.Module) else model, task.inputs, score


def hand_off(wb, folder, path):
    """The stages after distillation. The reviews are tokenized again, as the users of the file would."""
    texts = [line.rsplit("\t", 1)[0] for line in (folder / "sst2_train.tsv").read_text().splitlines()]
    report = wb.trim_vocabulary(AutoTokenizer.from_pretrained(quality_tasks.SENTIMENT), texts)
    print(report.summary)
    task = quality_tasks.sentiment(folder, "cpu", unseen=True, tokenizer=report.tokenizer)
    rows = [row("`trim_vocabulary`", wb.model, task)]
    to_int8(wb)
    print(wb.export(path, dynamic=DYNAMIC))
    return [*rows, row("`quantize` and `export`", Session(path), task)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=600, help="of distillation")
    parser.add_argument("--keep-flops", type=float, default=0.15)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--out", type=Path, help="where to keep the file")
    parser.set_defaults(device="cpu")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    task, _, batches, length = distillation.distilbert(options)
    rows = [row("Unedited", task.model, task)]
    wb = calibrated(task)
    print(wb.shrink(keep_flops=options.keep_flops, points=0).summary)
    rows.append(row("`shrink`", wb.model, task))
    print(wb.distill(batches, **length).summary)
    rows.append(row("`distill`", wb.model, task))
    with tempfile.TemporaryDirectory() as scratch:
        print_table(rows + hand_off(wb, options.folder, options.out or Path(scratch) / "model.onnx"))


if __name__ == "__main__":
    main()
