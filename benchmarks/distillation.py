"""What distillation wins back after a deep cut, beside a plain loop on the KL divergence.

    python -m benchmarks.distillation FOLDER [distilgpt2] [distilbert] [--steps 200] [--seconds 600] [--device cuda]

FOLDER is that of `benchmarks.quality`, with the reviews. DistilGPT-2 loses half of its heads and MLP units, and both
loops take the same steps of 4 × 128 tokens from WikiText-2's validation file. DistilBERT is shrunk to a tenth of its
multiply-adds, and both loops get the same seconds on SST-2's training sentences, without their labels.
"""

import argparse
import copy
import itertools
import random
import time
from pathlib import Path

import torch
import torch.nn.functional as F

from benchmarks import quality_tasks
from benchmarks.quality import calibrated, flops

DISTILGPT2 = "distilbert/distilgpt2"


def distilgpt2(options):
    from transformers import AutoTokenizer

    task = quality_tasks.language(options.folder, options.device, DISTILGPT2, count=32)
    text = (options.folder / "wikitext2_valid.txt").read_text()
    ids = torch.tensor(AutoTokenizer.from_pretrained(DISTILGPT2)(text, verbose=False).input_ids)
    batches = [{"input_ids": each} for each in ids[: len(ids) // 512 * 512].view(-1, 4, 128)]

    def cut(wb):
        wb.slim(task.blocks, 0.5, only=["heads", "MLP units"])

    return task, cut, batches, {"steps": options.steps}


def distilbert(options):
    from transformers import AutoTokenizer

    task = quality_tasks.sentiment(options.folder, options.device, unseen=True)
    tokenizer = AutoTokenizer.from_pretrained(quality_tasks.SENTIMENT)
    texts = [line.rsplit("\t", 1)[0] for line in (options.folder / "sst2_train.tsv").read_text().splitlines()]
    texts.sort(key=lambda text: len(tokenizer.tokenize(text)))
    settings = {"padding": True, "return_tensors": "pt", "return_token_type_ids": False}
    batches = [dict(tokenizer(texts[start : start + 32], **settings)) for start in range(0, len(texts), 32)]

    def cut(wb):
        wb.shrink(keep_flops=0.1, points=0)

    return task, cut, batches, {"seconds": options.seconds}


def plain_loop(student, teacher, batches, lr, steps=None, seconds=None):
    """AdamW at a constant rate, with no dropout. Returns the steps that it took."""
    optimizer, start = torch.optim.AdamW(student.parameters(), lr, weight_decay=0), time.monotonic()
    for step, batch in enumerate(itertools.cycle(random.Random(0).sample(batches, len(batches))), 1):
        inputs = {name: each.to(student.device) for name, each in batch.items()}
        with torch.no_grad():
            target = teacher(**inputs).logits.flatten(0, -2).log_softmax(1)
        ours = student(**inputs).logits.flatten(0, -2).log_softmax(1)
        F.kl_div(ours, target, reduction="batchmean", log_target=True).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == steps or (seconds and time.monotonic() - start >= seconds):
            return step


def measure(name, task, cut, batches, length, options):
    teacher = copy.deepcopy(task.model)

    def row(what, model, work=lambda: ""):
        start, cpu = time.perf_counter(), time.process_time()
        steps = work() or ""
        times = f"{time.perf_counter() - start:.0f} | {time.process_time() - cpu:.0f}"
        cost = flops(model, task.inputs) / flops(teacher, task.inputs)
        print(f"| {name}, {what} | {task.score(model):.2f} | {cost:.1%} | {steps} | {times} |", flush=True)

    def ours(**settings):
        report = wb.distill(batches, **length, **settings)
        print(f"  {report.summary}")
        return report.steps

    row("unedited", teacher)
    wb = calibrated(task)
    row("cut and repaired", wb.model, lambda: cut(wb))
    student = copy.deepcopy(wb.model)
    row("plain loop", student, lambda: plain_loop(student, teacher, batches, options.plain_lr, **length))
    for hidden in options.hidden:
        row(
            f"`distill({f'hidden={hidden:g}' if hidden is not None else ''})`",
            wb.model,
            lambda h=hidden: ours(hidden=h),
        )
        wb.undo()


def main():
    tasks = {"distilgpt2": distilgpt2, "distilbert": distilbert}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("tasks", nargs="*", default=list(tasks))
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--plain-lr", type=float, default=1e-4)
    parser.add_argument("--hidden", type=float, nargs="+", default=[None], help="a run for each of these weights")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    if unknown := set(options.tasks) - set(tasks):
        parser.error(f"no task {unknown.pop()!r}. They are: {', '.join(tasks)}")
    print(f"PyTorch {torch.__version__}, {options.device}, {torch.get_num_threads()} threads")
    print("| Row | Score | Multiply-adds | Steps | Seconds | CPU seconds |")
    for name in options.tasks:
        measure(name, *tasks[name](options), options)


if __name__ == "__main__":
    main()
