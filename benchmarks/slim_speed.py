"""The time to trace, cut and check each zoo model beside Torch-Pruning, and how it grows with depth.

python -m benchmarks.slim_speed [--repeats N] [--only TEXT ...]
"""

import argparse
import copy
import gc
import logging
import time
import warnings

import torch

from benchmarks import torch_pruning_peer as peer
from tests import zoo
from tests.analysis.channels import architectures
from workbench.surgery.slimming.edit import slim

AMOUNT = 0.25


def seconds(work, *args, **options):
    gc.collect()
    started = time.process_time()
    work(*args, **options)
    return time.process_time() - started


def ours(original, inputs):
    return seconds(slim, copy.deepcopy(original), inputs, amount=AMOUNT)


def theirs(original, inputs, our_seconds):
    """None where it raises, does not finish, or leaves a model that does not run."""
    model = copy.deepcopy(original)
    try:
        prepared = peer.prepare(model, inputs)
        with peer.patience(our_seconds):
            return seconds(peer.prune, model, inputs, AMOUNT, prepared)
    except Exception:
        return None


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=2, help="the best of this many counts")
    parser.add_argument("--only", nargs="*", default=[""], help="run the models whose names contain any of these")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    warm_up = zoo.ZOO["tv_resnet18"]()  # neither pays for its imports
    theirs(*warm_up, ours(*warm_up))
    times = {}
    for name in [name for name in zoo.ZOO if any(text in name for text in options.only)]:
        model, inputs = zoo.ZOO[name]()
        own = min(ours(model, inputs) for _ in range(options.repeats))
        if other := theirs(model, inputs, own):
            other = min([other, *(theirs(model, inputs, own) or other for _ in range(options.repeats - 1))])
        times[name] = own, other
        print(f"{name:36}{own:6.2f} s{f'{other:8.2f} s' if other else '     fails'}", flush=True)
    both = [pair for pair in times.values() if pair[1]]
    own, other = (sum(column) for column in zip(*both, strict=True))
    print(f"On the {len(both)} that both cut: {own:.1f} s and {other:.1f} s, a ratio of {own / other:.2f}.")
    print(f"The slowest model takes {max(pair[0] for pair in times.values()):.1f} s.")
    for depth in (8, 32, 128) if options.only == [""] else ():
        taken = ours(*architectures.from_transformers("mistral", num_hidden_layers=depth))
        print(f"{depth:4} blocks{taken:6.2f} s, {1000 * taken / depth:.0f} ms for each")


if __name__ == "__main__":
    main()
