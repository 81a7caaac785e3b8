"""What a user waits for on a Llama of 1.1 B parameters in bfloat16, beside other checkouts of this package.

    python -m benchmarks.billion [CHECKOUT ...] [--blocks N] [--threads N] [--passes] [--only SESSION ...]

Each session runs in a new process for each checkout. A row shows CPU seconds, and how far resident memory grew at its
peak. With several threads it shows wall seconds. `--passes` shows instead the multiply-adds of all matrix products, in
forward passes. Linux only.
"""

import argparse
import gc
import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

import workbench
from workbench import widgets
from workbench.widgets.kernel import kernel

HERE = Path(__file__).resolve().parents[1]
TOKENS, VOCABULARY = 16, 32000


def llama(blocks):
    """Each weight is a different stretch of one pool of normal values, since drawing them all takes a minute."""
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=2048,
        intermediate_size=5632,
        num_hidden_layers=blocks,
        num_attention_heads=32,
        num_key_value_heads=4,
    )
    torch.manual_seed(0)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").eval()
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    pool = (torch.randn(1 << 22) * 0.02).bfloat16()
    for parameter in model.parameters():
        for part in parameter.detach().view(-1).split((1 << 21) + 1):
            start = int(torch.randint(len(pool) - len(part), ()))
            part.copy_(pool[start : start + len(part)]) if parameter.ndim > 1 else part.fill_(1)
    return model, {"input_ids": torch.randint(VOCABULARY, (1, TOKENS))}


def resident(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


class Meter:
    def __call__(self, label, work):
        gc.collect()
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
        before, started = resident("VmRSS"), clock()
        result = work()
        seconds, peak = clock() - started, max(0, resident("VmHWM") - before)
        print(json.dumps([label, f"{seconds:.{2 + (seconds < 0.1)}f} s, {peak / 1e9:.2f} GB"]), flush=True)
        return result


class PassCounter(TorchDispatchMode):
    def __init__(self, model):
        super().__init__()
        self.one_pass = TOKENS * sum(each.weight.numel() for each in model.modules() if type(each) is torch.nn.Linear)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default) and not args[-1].is_meta:
            self.work += args[-2].numel() * args[-1].shape[1]
        return func(*args, **(kwargs or {}))

    def __call__(self, label, work):
        self.work = 0
        with self:
            result = work()
        print(json.dumps([label, f"{self.work / self.one_pass:.1f}"]), flush=True)
        return result


def looking(measure, model, inputs):
    with torch.no_grad():
        measure("One forward pass", lambda: model(**inputs))
    workbench.Workbench(torch.nn.Linear(2, 2), torch.zeros(2)).layers()  # imports are no part of a first call
    measure("`Workbench(model)`", lambda: workbench.Workbench(model))
    wb = measure("`Workbench(model, inputs)`", lambda: workbench.Workbench(model, inputs))
    measure("`wb.layers()`, first call", wb.layers)
    tree = widgets.LayerTree(wb)
    tree.on_shown()
    tree.live.cell_ended()
    loop = SimpleNamespace(call_later=lambda *_: None)  # what waits for idle time keeps no cell waiting
    kernel()._shell = SimpleNamespace(kernel=SimpleNamespace(io_loop=loop))
    measure("The end of a cell, with the widget shown", tree.live.cell_ended)


def loading(measure, model, inputs):
    workbench.Workbench(torch.nn.Linear(2, 2))
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        loaded = LlamaForCausalLM.from_pretrained(folder)
        measure("`Workbench(model)`, after `from_pretrained`", lambda: workbench.Workbench(loaded))


def pruning(measure, model, inputs):
    wb = workbench.Workbench(model, inputs)
    measure("`wb.prune(amount=0.5)`", lambda: wb.prune(amount=0.5))
    measure("Its undo", wb.undo)


def channels(measure, model, inputs):
    measure("`wb.channel_groups()`", workbench.Workbench(model, inputs).channel_groups)


def removing(measure, model, inputs):
    wb = workbench.Workbench(model, inputs)
    measure("`wb.remove` of a block", lambda: wb.remove("model.layers.1"))


def slimming(measure, model, inputs):
    wb = workbench.Workbench(model, inputs)
    ranking = {"scores": "magnitude"} if hasattr(wb, "flow") else {}  # version 0.1.0 has no other
    measure("`wb.slim` of a quarter of the MLP units, by weight norm", lambda: wb.slim("*.up_proj", 0.25, **ranking))


def saving(measure, model, inputs):
    wb = workbench.Workbench(model)
    with tempfile.TemporaryDirectory() as parent:
        measure("`wb.save`", lambda: wb.save(f"{parent}/saved"))
        measure("`workbench.restore`", lambda: workbench.restore(f"{parent}/saved", model))


SESSIONS = {each.__name__: each for each in (looking, pruning, channels, removing, slimming, loading, saving)}


def run(session, options):
    model, inputs = llama(options.blocks)
    SESSIONS[session](PassCounter(model) if options.passes else Meter(), model, inputs)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkouts", nargs="*", type=Path, help="folders that hold another version of `workbench`")
    parser.add_argument("--blocks", type=int, default=22)
    parser.add_argument("--threads", default="1")
    parser.add_argument("--passes", action="store_true")
    parser.add_argument("--only", nargs="*", choices=SESSIONS, default=list(SESSIONS))
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        for session in options.only:  # each in a fork, so that all share one import
            process = multiprocessing.get_context("fork").Process(target=run, args=(session, options))
            process.start()
            process.join()
        return
    checkouts, rows = [*options.checkouts, HERE], {}
    command = [sys.executable, "-P", __file__, "--inside", *sys.argv[1:]]
    for checkout in checkouts:
        environment = os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": options.threads}
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
            for label, figures in (json.loads(line) for line in process.stdout if line.startswith('["')):
                print(checkout, label, figures, file=sys.stderr, flush=True)
                rows.setdefault(label, {})[checkout] = figures
    print(f"| Call | {' | '.join(map(str, checkouts))} |\n|---{'|---' * len(checkouts)}|")
    for label, cells in rows.items():
        print(f"| {label} | {' | '.join(cells.get(each, 'fails') for each in checkouts)} |")


if __name__ == "__main__":
    main()
