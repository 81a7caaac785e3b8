"""Perplexity and CPU time of 4-bit quantization of SmolLM2-135M, beside torchao.

    python -m benchmarks.quantizing FOLDER [--model NAME] [--methods round gptq torchao torchao-hqq distill]

FOLDER holds wikitext2_valid.txt and wikitext2_test.txt. "distill" rounds and then trains for 100 steps.
"""

import argparse
import copy
import time
from pathlib import Path

import torch

from benchmarks.quality_tasks import language
from workbench import Workbench


def ours(model, task, options, method):
    wb = Workbench(model, task.inputs, history_budget=1 << 32)
    if method != "round":
        wb.calibrate(task.batches, augment=False)
    wb.quantize(bits=options.bits, group_size=options.group_size, method="gptq" if method == "gptq" else "round")
    if method == "distill":
        print(wb.distill(steps=options.steps))


def theirs(model, task, options, method):
    from torchao.quantization import IntxWeightOnlyConfig, MappingType, PerGroup, quantize_

    config = IntxWeightOnlyConfig(
        weight_dtype=getattr(torch, f"int{options.bits}"),
        granularity=PerGroup(options.group_size),
        mapping_type=MappingType.SYMMETRIC if "hqq" in method else MappingType.ASYMMETRIC,
        intx_choose_qparams_algorithm="hqq_scale_only" if "hqq" in method else "affine",
    )
    quantize_(model.get_submodule(task.blocks), config)


METHODS = {"round": ours, "gptq": ours, "distill": ours, "torchao": theirs, "torchao-hqq": theirs}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=["round", "gptq", "torchao", "torchao-hqq"])
    parser.add_argument("--bits", type=int, default=4)
    parser.add_argument("--group-size", type=int, default=64)
    parser.add_argument(
        "--windows", type=int, default=32, help="of 256 tokens to calibrate on; half as many are scored"
    )
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    task = language(options.folder, "cpu", options.model, options.windows)
    print(f"unedited: perplexity {(unedited := task.score(task.model)):.2f}", flush=True)
    for method in options.methods:
        model, start = copy.deepcopy(task.model), time.process_time()
        METHODS[method](model, task, options, method)
        seconds, score = time.process_time() - start, task.score(model)
        print(f"{method}: perplexity {score:.2f} ({score / unedited:.3f}×), {seconds:.0f} s of CPU", flush=True)


if __name__ == "__main__":
    main()
