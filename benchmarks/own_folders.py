"""Saves each model of the slimming sweep, and more with experts or for detection, as its library does, and loads it.

    python -m benchmarks.own_folders [--only TEXT ...]

Every saved tensor is random, and the model that loads them has other random values. All comparisons are bit for bit.
The folders of transformers are also compared with their model, and streamed.
"""

import argparse
import copy
import logging
import re
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import safetensors.torch
import timm
import torch
import torchvision
import transformers

import workbench
from benchmarks.slim_sweep import WithoutInitializing
from tests.saved_folders import MODELS, build, randomized
from workbench.base.errors import describe_error

SWEPT = re.findall(r"^\| ((?:timm|torchvision)/\S+)", Path(__file__).with_name("slim_sweep.md").read_text(), re.M)


def save(name, folder):
    """The model that was saved, and another of its kind."""
    library, architecture = name.split("/")
    if library == "transformers":
        (source := build(architecture, seed=0)).save_pretrained(folder)
        return source, build(architecture, seed=1)
    make = timm.create_model if library == "timm" else torchvision.models.get_model
    try:
        with torch.device("meta"), WithoutInitializing():
            model = make(architecture, num_classes=10).to_empty(device="cpu")
    except (RuntimeError, NotImplementedError):  # a few constructors read values
        model = make(architecture, num_classes=10)
    source = randomized(copy.deepcopy(model), seed=0)
    if library == "timm":
        state = source.state_dict()  # timm cannot write tied tensors as safetensors
        is_untied = len({tensor.data_ptr() for tensor in state.values()}) == len(state)
        timm.models.save_for_hf(source, folder, safe_serialization=is_untied)
    else:
        folder.mkdir()
        torch.save(source.state_dict(), folder / "model.pth")
    return source, randomized(model, seed=1)


def same(left, right):
    return left.keys() == right.keys() and all(torch.equal(left[name], right[name]) for name in left)


def loads(source, model, folder):
    report = workbench.Workbench(model).load(folder, strict=True)
    return report.complete and same(model.state_dict(), source.state_dict())


def compares(source, model, folder):
    return workbench.diff(folder, source).identical


def streams(source, model, folder):
    """Through a model on the meta device, the files come out as `save_pretrained` wrote them."""
    with torch.device("meta"):
        planned = type(source)(source.config)
    out = folder.with_name("streamed")
    workbench.Workbench(planned, weights=folder).save(out)
    written = {
        key: value
        for file in out.glob("model*.safetensors")
        for key, value in safetensors.torch.load_file(file).items()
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
    names, tried, passed = [*(f"transformers/{name}" for name in MODELS), *SWEPT], Counter(), Counter()
    for name in (name for name in names if any(text in name for text in options.only)):
        library = name.partition("/")[0]
        with tempfile.TemporaryDirectory() as parent:
            source, model = save(name, folder := Path(parent) / "saved")
            for label in CHECKS if library == "transformers" else ["load"]:
                try:
                    problem = None if CHECKS[label](source, model, folder) else "differs"
                except Exception as error:
                    problem = describe_error(error)
                tried[library, label] += 1
                passed[library, label] += problem is None
                if problem:
                    print(f"{name}, {label}: {problem[:300]}", flush=True)
    for (library, label), count in tried.items():
        print(f"{library}, {label}: {passed[library, label]} of {count}")
    raise SystemExit(int(passed != tried))


if __name__ == "__main__":
    main()
