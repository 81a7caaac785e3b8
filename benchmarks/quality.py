"""What calibrated pruning, repair and shrinking keep of real models, with no training of the weights.

    python -m benchmarks.quality FOLDER [ROW ...] [--device cuda]

FOLDER holds wikitext2_valid.txt and wikitext2_test.txt (the tokenized variant), and sst2_train.tsv and sst2_dev.tsv
(sentence, tab, label). The 'reviews-*' rows also need rt-polarity.pos and rt-polarity.neg, from NLTK's corpus
sentence_polarity. The fine-tuned image models are kept there too. A ROW is a name or a glob, such as 'gpt2-*'.
"""

import argparse
import copy
import fnmatch
import resource
import statistics
import time
from functools import partial
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

import workbench
from benchmarks import quality_tasks
from tests.zoo import call


def calibrated(task):
    wb = workbench.Workbench(task.model, task.inputs)
    wb.calibrate(task.batches)
    return wb


def unedited(task):
    return task.model


def prune(task, method, **options):
    wb = workbench.Workbench(task.model) if method == "magnitude" else calibrated(task)
    wb.prune(task.blocks, 0.5, method=method, **options)
    return wb.model


def slim(task, amount, repair=True, **options):
    wb = calibrated(task) if repair else workbench.Workbench(task.model, task.inputs)
    wb.slim(task.blocks, amount, only=["heads", "MLP units"], **options)
    return wb.model


def shrink(task, share):
    wb = calibrated(task)
    wb.shrink(keep_flops=share)
    return wb.model


def shrink_blocks(task, amount):
    """Removes this share of the blocks' weights as heads and MLP units."""
    inside, total = (sum(map(torch.numel, task.model.get_submodule(path).parameters())) for path in (task.blocks, ""))
    wb = calibrated(task)
    wb.shrink(task.blocks, keep_params=1 - amount * inside / total, blocks=False, points=0)
    return wb.model


def one_shot(task, amount):
    from benchmarks import one_shot_peer

    return one_shot_peer.cut(task, amount)


def torch_pruning(task, share, renew_norms=False):
    """The mildest of its ratios, in steps of 1/128, that meets the budget. Like us, it keeps a transformer's width."""
    from benchmarks import torch_pruning_peer as peer

    def pruned(ratio):
        model, inputs = copy.deepcopy(task.model), (task.inputs[:2],)
        ignored, attention = peer.prepare(model, inputs)
        peer.prune(model, inputs, ratio, (ignored + ([model.patch_embed.proj] if attention else []), attention))
        return model

    low, high, budget = 0.0, 1.0, share * flops(task.model, task.inputs)
    for _ in range(7):
        middle = (low + high) / 2
        low, high = (low, middle) if flops(pruned(middle), task.inputs) <= budget else (middle, high)
    model = pruned(high)
    if renew_norms:
        torch.optim.swa_utils.update_bn(task.batches, model)
    return model


MASKS = {method: partial(prune, method=method) for method in ("magnitude", "wanda", "sparsegpt", "best")}
LANGUAGE = {
    **MASKS,
    "best-global": partial(prune, method="best", scope="global"),
    "best-2:4": partial(prune, method="best", pattern="2:4"),
    "slim-magnitude": partial(slim, amount=0.25, repair=False, scores="magnitude"),
    "slim": partial(slim, amount=0.25),
    "shrink": partial(shrink_blocks, amount=0.25),
}
SENTIMENT = {
    "slim-magnitude": partial(slim, amount=2 / 3, repair=False, scores="magnitude"),
    "one-shot": partial(one_shot, amount=2 / 3),
    "slim": partial(slim, amount=2 / 3),
    "slim-global": partial(slim, amount=2 / 3, scope="global"),
    "shrink-third": partial(shrink_blocks, amount=2 / 3),
    "shrink": partial(shrink, share=0.25),
}
IMAGES = {"shrink": partial(shrink, share=0.5), "torch-pruning": partial(torch_pruning, share=0.5)}
TASKS = {
    "gpt2": (quality_tasks.language, LANGUAGE),
    "distilgpt2": (
        partial(quality_tasks.language, name="distilbert/distilgpt2", count=32),
        {"slim": partial(slim, amount=0.5), "best": MASKS["best"]},
    ),
    "sst2": (quality_tasks.sentiment, SENTIMENT),
    "reviews": (partial(quality_tasks.sentiment, unseen=True), SENTIMENT),
    "resnet": (
        partial(quality_tasks.digits, kind="resnet"),
        IMAGES | {"torch-pruning-norms": partial(torch_pruning, share=0.5, renew_norms=True)},
    ),
    "vit": (partial(quality_tasks.digits, kind="vit"), IMAGES),
}


@torch.no_grad()
def run(model, inputs):
    call(model, inputs if isinstance(inputs, dict) else (inputs,))
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def flops(model, inputs):
    with FlopCounterMode(display=False) as counter:
        run(model, inputs)
    return counter.get_total_flops()


def speed(model, original, inputs):
    """The median ratio over runs that take turns."""

    def seconds(each):
        start = time.perf_counter()
        run(each, inputs)
        return time.perf_counter() - start

    return statistics.median([seconds(original) / seconds(model) for _ in range(10)][1:])


def measure(name, task, edit):
    original, task = task.model, task._replace(model=copy.deepcopy(task.model))
    start, cpu = time.perf_counter(), time.process_time()
    model = edit(task).eval()
    seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
    kept, before = (
        sum(int(p.count_nonzero()) for p in each.get_submodule(task.blocks).parameters() if p.ndim > 1)
        for each in (model, original)
    )
    cost = flops(model, task.inputs) / flops(original, task.inputs)
    faster = f"{speed(model, original, task.inputs):.2f}×" if cost < 1 else ""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    figures = f"{task.score(model):.2f} | {kept / before:.1%} | {cost:.1%} | {faster}"
    print(f"| {name} | {figures} | {seconds:.0f} | {cpu:.0f} | {peak:.1f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("rows", nargs="*", default=["*"])
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    rows = {
        f"{task}-{row}": (task, edit)
        for task, (_, own) in TASKS.items()
        for row, edit in ({"unedited": unedited} | own).items()
    }
    chosen = [name for name in rows if any(fnmatch.fnmatch(name, pattern) for pattern in options.rows)]
    if not chosen:
        parser.error(f"no such row. They are: {', '.join(rows)}")
    print(f"PyTorch {torch.__version__}, {options.device}, {torch.get_num_threads()} threads")
    print("| Row | Score | Block weights | Multiply-adds | Speed | Seconds | CPU seconds | Peak GB so far |")
    loaded = None
    for name in chosen:
        if loaded != rows[name][0]:
            loaded = rows[name][0]
            task = TASKS[loaded][0](options.folder, options.device)
        measure(name, task, rows[name][1])


if __name__ == "__main__":
    main()
