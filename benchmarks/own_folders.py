"""Saves each transformers model of the slimming sweep, and more with experts or for detection, and reads it back.

    python -m benchmarks.own_folders [--only TEXT ...]

Every saved tensor is random, and the model that loads them has other random values. All comparisons are bit for bit.
"""

import argparse
import logging
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import safetensors.torch
import torch
import transformers

import workbench
from tests.saved_folders import MODELS, build
from workbench.base.errors import describe_error


def same(left, right):
    return left.keys() == right.keys() and all(torch.equal(left[name], right[name]) for name in left)


def loads(name, source, folder):
    model = build(name, seed=1)
    report = workbench.Workbench(model).load(folder, strict=True)
    return report.complete and same(model.state_dict(), source.state_dict())


def compares(name, source, folder):
    return workbench.diff(folder, source).identical


def streams(name, source, folder):
    """Through a model on the meta device, the files come out as `save_pretrained` wrote them."""
    with torch.device("meta"):
        planned = type(source)(source.config)
    out = folder.with_name("streamed")
    workbench.Workbench(planned, weights=folder).save(out)
    written = {
        key: value for file in out.glob("*.safetensors") for key, value in safetensors.torch.load_file(file).items()
    }
    return same(written, safetensors.torch.load_file(folder / "model.safetensors"))


CHECKS = {"load": loads, "diff": compares, "weights= and save": streams}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="*", default=[""], help="run the models whose names contain any of these")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    names, passed = [name for name in MODELS if any(text in name for text in options.only)], Counter()
    for name in names:
        source = build(name, seed=0)
        with tempfile.TemporaryDirectory() as parent:
            source.save_pretrained(folder := Path(parent) / "saved")
            passed["other layout"] += not safetensors.torch.load_file(folder / "model.safetensors").keys() <= set(
                source.state_dict()
            )
            for label, check in CHECKS.items():
                try:
                    problem = None if check(name, source, folder) else "differs"
                except Exception as error:
                    problem = describe_error(error)
                passed[label] += problem is None
                if problem:
                    print(f"{name}, {label}: {problem[:300]}")
    print(
        f"transformers {transformers.__version__}; {passed['other layout']} models save names that their modules lack"
    )
    for label in CHECKS:
        print(f"{label}: {passed[label]} of {len(names)}")
    raise SystemExit(any(passed[label] < len(names) for label in CHECKS))


if __name__ == "__main__":
    main()
