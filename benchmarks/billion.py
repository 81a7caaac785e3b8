"""What a user waits for on a Llama of 1.1 B parameters in bfloat16, beside other checkouts of this package.

    python -m benchmarks.billion [CHECKOUT ...] [--blocks N] [--only TEXT ...]

Each row runs in a new process for each checkout. It shows CPU seconds, the growth of resident memory at its peak, and
how many times the model was run with its weights. Linux only.
"""

import argparse
import gc
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parents[1]
TOKENS, VOCABULARY = 16, 32000


def llama(blocks):
    """Each weight is a different stretch of one pool of normal values, since drawing them all takes a minute."""
    import torch
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=2048,
        intermediate_size=5632,
        num_hidden_layers=blocks,
        num_attention_heads=32,
        num_key_value_heads=4,
    )
    torch.manual_seed(0)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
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
    def __init__(self, model):
        self.runs = 0
        norm = type(model.model.norm)
        plain, last = norm.forward, model.model.norm

        def counted(module, hidden):  # on the class, so that the model carries no hook
            self.runs += module is last and not hidden.is_meta
            return plain(module, hidden)

        norm.forward = counted

    def __call__(self, label, work):
        gc.collect()
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        self.runs, before, started = 0, resident("VmRSS"), time.process_time()
        result = work()
        print(json.dumps([label, time.process_time() - started, resident("VmHWM") - before, self.runs]), flush=True)
        return result


def looking(measure, model, inputs):
    import pandas  # noqa: F401  (its import is no part of the first call)
    import torch

    import workbench

    with torch.no_grad():
        model(**inputs)
        measure("One forward pass", lambda: model(**inputs))
    workbench.Workbench(torch.nn.Linear(2, 2), torch.zeros(2)).layers()
    measure("`Workbench(model)`", lambda: workbench.Workbench(model))
    wb = measure("`Workbench(model, inputs)`", lambda: workbench.Workbench(model, inputs))
    measure("`wb.layers()`, first call", wb.layers)
    measure("`wb.layers()` again", wb.layers)
    widget = measure("Showing the widget", wb._repr_mimebundle_)
    measure("The end of a cell", wb.refresh)
    del widget


def opened(model, inputs):
    import workbench

    return workbench.Workbench(model, inputs)


def pruning(measure, model, inputs):
    wb = opened(model, inputs)
    measure("`wb.prune(amount=0.5)`", lambda: wb.prune(amount=0.5))
    measure("Its undo", wb.undo)


def channels(measure, model, inputs):
    measure("`wb.channel_groups()`", opened(model, inputs).channel_groups)


def removing(measure, model, inputs):
    wb = opened(model, inputs)
    measure("`wb.remove` of a block", lambda: wb.remove("model.layers.1"))
    measure("`wb.remove` of another", lambda: wb.remove("model.layers.1"))


def slimming(measure, model, inputs):
    wb = opened(model, inputs)
    measure("`wb.slim` of the MLPs", lambda: wb.slim("*.mlp.up_proj", amount=0.25))


def saving(measure, model, inputs):
    import workbench

    wb = opened(model, inputs)
    with tempfile.TemporaryDirectory() as parent:
        measure("`wb.save`", lambda: wb.save(f"{parent}/saved"))
        measure("`workbench.restore`", lambda: workbench.restore(f"{parent}/saved", model))


SESSIONS = {each.__name__: each for each in (looking, pruning, channels, removing, slimming, saving)}


def cell(seconds, peak, runs):
    return f"{seconds:.2f} s, {peak / 1e9:.2f} GB" + (f", {runs} run{'s' * (runs > 1)}" if runs else "")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkouts", nargs="*", type=Path, help="folders that hold another version of `workbench`")
    parser.add_argument("--blocks", type=int, default=22)
    parser.add_argument("--only", nargs="*", choices=SESSIONS, default=list(SESSIONS))
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        model, inputs = llama(options.blocks)
        SESSIONS[options.only[0]](Meter(model), model, inputs)
        return
    checkouts = [*options.checkouts, HERE]
    print(f"| Call | {' | '.join(map(str, checkouts))} |\n|---{'|---' * len(checkouts)}|")
    for session in options.only:
        rows = {}
        for checkout in checkouts:
            command = [sys.executable, "-P", __file__, "--inside", f"--blocks={options.blocks}", "--only", session]
            environment = os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}
            output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
            for label, *figures in (json.loads(line) for line in output.splitlines() if line.startswith('["')):
                rows.setdefault(label, []).append(cell(*figures))
        for label, cells in rows.items():
            print(f"| {label} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
