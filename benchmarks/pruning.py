"""Global magnitude pruning and histograms of BERT-base's 85 M linear weights, beside PyTorch's own.

    python -m benchmarks.pruning [--device cuda] [--random-weights]

Each pruning runs in a process of its own, so that its peak memory can be read. That part needs Linux.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable

import torch
from torch import nn
from torch.nn.utils import prune as torch_prune

import workbench
from benchmarks.memory import watch_peak
from workbench.tensors.statistics import StatisticsCache, statistics

CONTENDERS = ("global_unstructured", "surgery.prune", "wb.prune")


def linear_layers(random_weights: bool, device: str) -> nn.ModuleList:
    if random_weights:
        torch.manual_seed(0)
        shapes = [(768, 768)] * 4 + [(768, 3072), (3072, 768)]
        layers = nn.ModuleList(nn.Linear(*shape) for _ in range(12) for shape in shapes)
    else:
        from transformers import AutoModel

        encoder = AutoModel.from_pretrained("google-bert/bert-base-uncased").encoder
        layers = nn.ModuleList(module for module in encoder.modules() if isinstance(module, nn.Linear))
    for parameter in layers.parameters():  # out of the mapped file, so that first writes do not count as extra memory
        parameter.data = parameter.data.to(device, copy=True)
    return layers


def seconds(work: Callable[[], object], device: str) -> float:
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def prune_with(contender: str, layers: nn.ModuleList) -> object:
    if contender == "global_unstructured":
        weights = [(layer, "weight") for layer in layers]
        return torch_prune.global_unstructured(weights, torch_prune.L1Unstructured, amount=0.5)
    if contender == "surgery.prune":
        return workbench.surgery.prune(layers, amount=0.5, scope="global")
    return workbench.Workbench(layers).prune(amount=0.5, scope="global")


def measure_pruning(contender: str, random_weights: bool, device: str) -> dict[str, float]:
    prune_with(contender, nn.ModuleList([nn.Linear(64, 64)]).to(device))  # load kernels before the clock starts
    layers = linear_layers(random_weights, device)
    original = [layer.weight.detach().to("cpu", copy=True) for layer in layers]
    peak = watch_peak(device)
    elapsed = seconds(lambda: prune_with(contender, layers), device)
    memory = peak()
    zeroed = [old[layer.weight.cpu() == 0].abs() for old, layer in zip(original, layers, strict=True)]
    return {
        "seconds": elapsed,
        "memory": memory / sum(weight.nbytes for weight in original),
        "threshold": max(float(values.max()) for values in zeroed),
        "zeros": sum(len(values) for values in zeroed),
    }


def compare_histograms(random_weights: bool, device: str) -> None:
    weights = [layer.weight.detach() for layer in linear_layers(random_weights, device)]
    cache = StatisticsCache()
    cache(weights)
    ways = {
        "torch.histc and count_nonzero": lambda: [(torch.histc(w, 80), int(torch.count_nonzero(w))) for w in weights],
        "statistics": lambda: statistics(weights),
        "statistics, filling the cache": lambda: StatisticsCache()(weights),
        "statistics, nothing changed": lambda: cache(weights),
    }
    rounds = [[seconds(work, device) for work in ways.values()] for _ in range(5)]
    best = [min(times) for times in zip(*rounds, strict=True)]
    print("\n| Histograms, best of 5 | Seconds | Times faster |\n|---|---|---|")
    for name, elapsed in zip(ways, best, strict=True):
        print(f"| {name} | {elapsed:.3f} | {best[0] / elapsed:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--random-weights", action="store_true", help="the same shapes, with no download")
    parser.add_argument("--only", choices=CONTENDERS, help="measure one contender, and print JSON")
    options = parser.parse_args()
    if options.only:
        print(json.dumps(measure_pruning(options.only, options.random_weights, options.device)))
        return
    print(
        "| Pruning | Seconds | Times faster | Extra memory / weights | Threshold | Zeros |\n|---|---|---|---|---|---|"
    )
    results = []
    for contender in CONTENDERS:
        command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--only", contender]
        result = json.loads(subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()[-1])
        results.append(result)
        speed = f"{result['seconds']:.3f} | {results[0]['seconds'] / result['seconds']:.1f}"
        print(f"| {contender} | {speed} | {result['memory']:.3f} | {result['threshold']:.9g} | {result['zeros']:,} |")
    compare_histograms(options.random_weights, options.device)


if __name__ == "__main__":
    main()
