"""Slims the smallest model of every timm and torchvision family, and many transformers architectures.

    python -m benchmarks.slim_sweep RESULTS_FOLDER [--only TEXT ...] [--again] [--seconds N] [--table FILE]

Each result is kept as it comes, so a run can be stopped and started again.
"""

import argparse
import copy
import gc
import json
import logging
import math
import re
import signal
import time
import warnings
from collections import defaultdict
from pathlib import Path

import torch

from tests.surgery.channels import architectures, oracle
from tests.zoo import call, outputs
from workbench.errors import WorkbenchError, describe_error
from workbench.surgery.channels import slim

AMOUNT, ENOUGH, TOLERANCE, PEER_SECONDS = 0.25, 0.10, 1e-3, 60


class TooLarge(BaseException):
    pass


class WithoutInitialising(torch.overrides.TorchFunctionMode):
    """Random initialisers are slow on the meta device, where they do nothing."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        target = args[0] if args else kwargs.get("tensor")
        if name.endswith("_") and not name.endswith("__") and getattr(target, "is_meta", False):
            return target
        return function(*args, **kwargs)


def parameter_count(make, limit):
    """Building stops as soon as the model is far past `limit`."""
    total = 0

    def count(module, name, parameter):
        nonlocal total
        if (total := total + (0 if parameter is None else parameter.numel())) > 1.25 * limit:
            raise TooLarge

    with torch.nn.modules.module.register_module_parameter_registration_hook(count):
        try:
            try:
                with torch.device("meta"), WithoutInitialising():
                    return oracle.size(make())
            except (RuntimeError, NotImplementedError):  # a few constructors read values
                total = 0
                return oracle.size(make())
        except TooLarge:
            return math.inf


def smallest(family):
    best = math.inf, ""
    for name in sorted(family, key=lambda name: not re.search("tiny|nano|pico|femto|atto|small|xs|[a-z]0|_0", name)):
        best = min(best, (parameter_count(family[name], best[0]), name))
    return best[1]


def smallest_models(folder):
    import timm
    from torchvision import models

    cache = folder / f"models-timm-{timm.__version__}.json"
    if not cache.exists():
        families = defaultdict(dict)
        for family in timm.list_modules():
            for name in timm.list_models(module=family, exclude_filters="test_*"):
                families[family][f"timm/{name}"] = lambda name=name: timm.create_model(name, num_classes=10)
        for name in models.list_models(module=models):
            builder = models.get_model_builder(name)
            families[builder.__module__][f"torchvision/{name}"] = builder
        cache.write_text(json.dumps(sorted(map(smallest, families.values()))))
    return json.loads(cache.read_text()) + [f"transformers/{name}" for name in architectures.TRANSFORMERS]


def raises(function, *args):
    try:
        function(*args)
    except Exception as error:
        return describe_error(error)
    return None


def judge(original, inputs, cut, *, exact):
    """Cut a copy, and then use it as its owner would: on other inputs, in training, and to generate."""
    model, fresh = copy.deepcopy(original), oracle.other_inputs(inputs)
    started = time.process_time()
    try:
        report = cut(model)
    except WorkbenchError as error:
        untouched = oracle.state(model) == oracle.state(original)
        return {"outcome": "refused" if untouched else "broken", "why": str(error)}
    except Exception as error:
        return {"outcome": "broken", "why": describe_error(error)}
    result = {"seconds": time.process_time() - started, "lost": 1 - oracle.size(model) / oracle.size(original)}
    uses = [lambda m: oracle.distance(m, original, fresh), lambda m: oracle.train_one_step(m, fresh)]
    if getattr(original, "can_generate", bool)():
        uses.append(lambda m: m.generate(fresh["input_ids"], max_new_tokens=3, do_sample=False))
    for use in uses:
        if (why := raises(use, model)) and not raises(use, original):
            return result | {"outcome": "broken", "why": why}
    if exact:
        result["error"] = oracle.distance(model, oracle.zeroed(original, report.kept), fresh)
        result["skipped"] = dict(list(report.skipped.items())[:400])
        if not result["error"] < TOLERANCE:
            return result | {"outcome": "wrong"}
    return result | {"outcome": "cut"}


def with_peer(original, inputs):
    from benchmarks import torch_pruning_peer as peer

    def give_up(*_):
        raise TimeoutError(f"no result in {PEER_SECONDS} s")

    def cut(model):
        peer.prune(model, inputs, AMOUNT, peer.prepare(model, inputs))

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(PEER_SECONDS)
    try:
        return judge(original, inputs, cut, exact=False)
    finally:
        signal.alarm(0)


COLUMNS = {
    "default": lambda model, inputs: judge(model, inputs, lambda m: slim(m, inputs, amount=AMOUNT), exact=True),
    "inexact": lambda model, inputs: judge(
        model, inputs, lambda m: slim(m, inputs, amount=AMOUNT, inexact=True), exact=False
    ),
    "peer": with_peer,
}


def cell(result):
    return f"{result['lost']:.0%}" if result["outcome"] == "cut" else result["outcome"] if result else ""


def table(results):
    lines = ["| | `slim` | `inexact=True` | Torch-Pruning |", "|---|---|---|---|"]
    tests = {
        "Lose at least 10%": lambda result: result["outcome"] == "cut" and result["lost"] >= ENOUGH,
        "Lose less, or are refused and untouched": lambda result: (
            result["outcome"] == "refused" or (result["outcome"] == "cut" and result["lost"] < ENOUGH)
        ),
        "Raise another error, or are left broken": lambda result: result["outcome"] == "broken",
    }
    for label, test in tests.items():
        counts = [sum(test(row[column]) for row in results.values()) for column in COLUMNS]
        lines.append(f"| {label} | {' | '.join(f'{n} of {len(results)} ({n / len(results):.1%})' for n in counts)} |")
    wrong = sum(row["default"]["outcome"] == "wrong" for row in results.values())
    lines += [f"| Differ from the zeroed model | {wrong} | not compared | not compared |", ""]
    lines += ["| Model | Parameters | `slim` | Error | `inexact=True` | Torch-Pruning |", "|---|--:|--:|--:|--:|--:|"]
    for name, row in results.items():
        error = f"{row['default']['error']:.0e}" if "error" in row["default"] else ""
        cells = [cell(row["default"]), error, cell(row["inexact"]), cell(row["peer"])]
        lines.append(f"| {name} | {row['parameters'] / 1e6:.1f} M | {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="*", default=[""], help="run the models whose names contain any of these")
    parser.add_argument("--columns", nargs="*", default=list(COLUMNS), choices=list(COLUMNS))
    parser.add_argument("--again", action="store_true", help="replace the results that are already there")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no model after this long")
    parser.add_argument("--table", type=Path, help="write the Markdown tables here")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    options.folder.mkdir(parents=True, exist_ok=True)
    deadline, results = time.monotonic() + options.seconds, {}
    for name in smallest_models(options.folder):
        path = options.folder / f"{name.replace('/', '-')}.json"
        row = results[name] = json.loads(path.read_text()) if path.exists() else {}
        columns = [column for column in options.columns if options.again or column not in row]
        if columns and any(text in name for text in options.only) and time.monotonic() < deadline:
            model, inputs = architectures.build(name)
            with torch.no_grad():
                assert all(output.isfinite().all() for output in outputs(call(model, inputs))), name
            row["parameters"] = oracle.size(model)
            for column in columns:
                row[column] = result = COLUMNS[column](model, inputs)
                print(
                    f"{name:44}{column:8}{cell(result):>8}{result.get('seconds', 0):6.1f} s",
                    result.get("why", "")[:200],
                )
                path.write_text(json.dumps(row))
                gc.collect()
    if options.table:
        options.table.write_text(table(results))


if __name__ == "__main__":
    main()
