"""Slims the smallest model of every timm and torchvision family, and many transformers architectures.

    python -m benchmarks.slim_sweep RESULTS_FOLDER [--only TEXT ...] [--seconds N] [--table FILE]

Each result is kept as it comes, so a run can be stopped and started again.
"""

import argparse
import copy
import gc
import json
import logging
import math
import re
import time
import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch
from torch.utils import _pytree as pytree

from tests.analysis.channels import architectures, oracle
from workbench.base.errors import WorkbenchError, describe_error
from workbench.surgery.slimming.edit import slim

AMOUNT, ENOUGH, TOLERANCE = 0.25, 0.10, 1e-3


class TooLarge(BaseException):
    pass


class WithoutInitializing(torch.overrides.TorchFunctionMode):
    """Random initializers are slow on the meta device, where they do nothing."""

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
                with torch.device("meta"), WithoutInitializing():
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
    """Cut a copy, and then use it as its owner would: on other inputs, to generate, and in training."""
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
    reference = oracle.zeroed(original, report.kept) if exact else original

    def compare(model):
        error = oracle.distance(model, reference, fresh)
        if exact and error > TOLERANCE:  # with random weights, some models blow rounding up to the size of the output
            wide = pytree.tree_map(lambda tensor: tensor.double() if tensor.is_floating_point() else tensor, fresh)
            error = oracle.distance(copy.deepcopy(model).double(), copy.deepcopy(reference).double(), wide)
            result["float64"] = True
        result.setdefault("error", error)

    def generate(model):
        with torch.random.fork_rng(devices=[]):
            logits = oracle.generated(model, fresh["input_ids"])
            wanted = oracle.generated(reference, fresh["input_ids"]) if exact else logits
        result["error"] = max(result.get("error", 0), float((logits - wanted).norm() / wanted.norm()))

    generates = getattr(original, "can_generate", bool)()
    for use in (compare, *[generate] * generates, lambda model: oracle.train_one_step(model, fresh)):
        if (why := raises(use, model)) and not raises(use, reference):
            return result | {"outcome": "broken", "why": why}
    if not exact:
        return result | {"outcome": "cut", "error": None}
    return result | {"outcome": "cut" if result["error"] < TOLERANCE else "wrong", "skipped": report.skipped}


def with_slim(model, inputs, row, **options):
    return judge(model, inputs, lambda copied: slim(copied, inputs, amount=AMOUNT, **options), exact=not options)


def with_peer(model, inputs, row):
    from benchmarks import torch_pruning_peer as peer

    def cut(copied):
        prepared = peer.prepare(copied, inputs)
        with peer.patience(row["default"].get("seconds", 1)):
            peer.prune(copied, inputs, AMOUNT, prepared)

    return judge(model, inputs, cut, exact=False)


COLUMNS = {"default": with_slim, "peer": with_peer, "inexact": partial(with_slim, inexact=True)}
TITLES = {"default": "`slim`", "peer": "Torch-Pruning", "inexact": "`inexact=True`"}
PREAMBLE = """# The slimming sweep

Written by `benchmarks/slim_sweep.py`; [the manual](../docs/slimming.md#measurements) explains it. A percentage is the
share of parameters removed at `amount=0.25`. The error is relative to the zeroed model's output, on new inputs.
"""
VERDICTS = {
    "Lose at least 10%": lambda result: result["outcome"] == "cut" and result["lost"] >= ENOUGH,
    "Lose less, or are refused and untouched": lambda result: (
        result["outcome"] == "refused" or (result["outcome"] == "cut" and result["lost"] < ENOUGH)
    ),
    "Raise another error, do not finish, or are left broken": lambda result: result["outcome"] == "broken",
}


def cell(result):
    if result["outcome"] == "broken":
        return "no result" if "TimeoutError" in result["why"] else "fails"
    return f"{result['lost']:.1%}" if result["outcome"] == "cut" else result["outcome"]


def table(results, columns):
    rows = {name: row for name, row in results.items() if "default" in row}
    titles = " | ".join(TITLES[column] for column in columns)
    lines = [PREAMBLE, f"| Models that | {titles} |", "|---|" + "--:|" * len(columns)]
    for label, test in VERDICTS.items():
        verdicts = [[test(row[column]) for row in rows.values() if column in row] for column in columns]
        lines.append(f"| {label} | {' | '.join(f'{sum(each)} of {len(each)}' for each in verdicts)} |")
    wrong = sum(row["default"]["outcome"] == "wrong" for row in rows.values())
    lines += [f"| Differ from the zeroed model | {wrong} |" + " not compared |" * (len(columns) - 1), ""]
    lines += [f"| Model | Parameters | Error of `slim` | {titles} |", "|---|--:|--:|" + "--:|" * len(columns)]
    for name, row in rows.items():
        error = f"{row['default']['error']:.0e}" if "error" in row["default"] else ""
        error += " in float64" * row["default"].get("float64", False)
        cells = " | ".join(cell(row[column]) if column in row else "not run" for column in columns)
        lines.append(f"| {name} | {row['parameters'] / 1e6:.1f} M | {error} | {cells} |")
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="*", default=[""], help="run the models whose names contain any of these")
    parser.add_argument("--skip", nargs="*", default=[], help="but not those whose names contain any of these")
    parser.add_argument("--columns", nargs="*", default=["default", "peer"], choices=list(COLUMNS))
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
        wanted = any(text in name for text in options.only) and not any(text in name for text in options.skip)
        if columns and wanted and time.monotonic() < deadline:
            model, inputs = architectures.build(name)
            row["parameters"] = oracle.size(model)
            for column in columns:
                row[column] = result = COLUMNS[column](model, inputs, row)
                print(
                    f"{name:44}{column:8}{cell(result):>10}{result.get('seconds', 0):6.1f} s",
                    result.get("why", "")[:200],
                )
                path.write_text(json.dumps(row))
            gc.collect()
    if options.table:
        options.table.write_text(table(results, options.columns))


if __name__ == "__main__":
    main()
