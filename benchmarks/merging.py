"""Times `workbench merge` beside mergekit, and compares their results. Linux only.

python -m benchmarks.merging FOLDER --mergekit ENVIRONMENT/bin/mergekit-yaml [--gigabytes 1] [--methods linear ...]

Install mergekit in an environment of its own. The sources are two bfloat16 Llamas, which differ from their base by
noise. FOLDER needs room for five times the size. Our command runs under the memory cap of `workbench apply`.
"""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import workbench
from benchmarks.streaming import of_size, sync, write_checkpoint

WEIGHTS, DENSITY = (0.7, 0.3), 0.2
PEER_NAMES = {"linear": "linear", "slerp": "slerp", "task_arithmetic": "task_arithmetic", "ties": "ties"}
PEER_NAMES["dare"] = "dare_linear"
# Runs a command, and prints its CPU time and peak memory. A small parent, since a child starts at its parent's peak.
MEASURED = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL); "
    "used = resource.getrusage(resource.RUSAGE_CHILDREN); print(used.ru_utime + used.ru_stime, used.ru_maxrss)"
)


def write_tuned(base, folder, seed):
    noise = 0.002 * torch.randn(1 << 22, generator=torch.Generator().manual_seed(seed))
    shutil.copytree(base, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    for file in base.glob("*.safetensors"):
        tensors = load_file(file)
        for tensor in tensors.values():
            for part in tensor.view(-1).split(len(noise)):
                part += noise[: len(part)]
        save_file(tensors, folder / file.name)
        sync(folder / file.name)


def measure(command, cap=None):
    """Wall seconds, CPU seconds, and the peak of resident memory in GB."""
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", MEASURED, *map(str, command)],
        preexec_fn=cap and (lambda: resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))),
        capture_output=True,
        text=True,
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
    )
    if done.returncode:
        sys.exit(done.stderr)
    processor, kilobytes = done.stdout.split()
    return time.perf_counter() - started, float(processor), int(kilobytes) * 1024 / 1e9


def ours(method, base, sources, out):
    options = ["--method", method, "--weights", ",".join(map(str, WEIGHTS)), "--quiet"]
    options += ["--base", base] * (method not in ("linear", "slerp"))
    options += ["--density", DENSITY] * (method in ("ties", "dare"))
    return [sys.executable, "-m", "workbench", "merge", *sources, out, *options]


def peer_config(method, base, sources):
    models = [{"model": str(each)} for each in sources]
    config = {"merge_method": PEER_NAMES[method], "models": models, "dtype": "bfloat16"}
    if method == "slerp":
        return config | {"base_model": str(sources[0]), "parameters": {"t": WEIGHTS[1]}}
    for model, weight in zip(models, WEIGHTS, strict=True):
        model["parameters"] = {"weight": weight} | ({"density": DENSITY} if method in ("ties", "dare") else {})
    if method == "ties":  # in bfloat16, its rounding of the changes would keep other entries and elect other signs
        config |= {"dtype": "float32", "out_dtype": "bfloat16"}
    return config if method == "linear" else config | {"base_model": str(base)}


def threshold(source, base):
    """The smallest change that TIES keeps."""
    changes = source.float().sub_(base).abs_().view(-1).numpy()
    changes.partition(first := len(changes) - max(1, int(DENSITY * len(changes))))
    return float(changes[first])


def difference(first, second, inputs, trimmed):
    """Gaps are in units of bfloat16's eps, relative to the largest value that went in or came out.

    Many bfloat16 changes are exactly at the threshold of TIES. Which of those are kept is arbitrary.
    """
    checkpoints = [workbench.open_checkpoint(each) for each in (first, second, *inputs)]
    assert checkpoints[0].shapes == checkpoints[1].shapes
    differing, tied, worst = 0, 0, 0.0
    for name in checkpoints[0]:
        own, peer, base, *sources = tensors = [each[name].view(-1) for each in checkpoints]
        where = (own != peer).nonzero()[:, 0]
        differing += len(where)
        for source in sources if trimmed else ():
            is_tied = (source[where].float() - base[where]).abs() == threshold(source, base)
            where, tied = where[~is_tied], tied + int(is_tied.sum())
        if len(where):
            values = torch.stack([each[where] for each in tensors]).float()
            worst = max(worst, float(((values[0] - values[1]).abs() / values.abs().amax(0)).max()))
    count, eps = checkpoints[0].numel, torch.finfo(torch.bfloat16).eps
    return (
        f"{1 - differing / count:.3%} equal, {tied / count:.3%} at a threshold, the rest within {worst / eps:.2f} eps"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--mergekit", required=True, help="its mergekit-yaml command")
    parser.add_argument("--gigabytes", type=float, default=1)
    parser.add_argument("--methods", nargs="+", choices=PEER_NAMES, default=list(PEER_NAMES))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as root:
        base, a, b, out, peer_out, config = (Path(root) / each for each in ("base", "a", "b", "out", "peer", "c.yaml"))
        model = of_size(options.gigabytes)
        model.config.architectures = [type(model).__name__]
        cap = 10**9 + 3 * write_checkpoint(model, base)
        for seed, folder in enumerate((a, b)):
            write_tuned(base, folder, seed)
        print(f"The cap is {cap / 1e9:.2f} GB. Each side has wall seconds, CPU seconds and peak GB.")
        for name, command in (("ours", [sys.executable, "-m", "workbench"]), ("mergekit", [options.mergekit])):
            _, started = (measure([*command, "--help"]) for _ in range(2))  # the first may compile bytecode
            print("start-up alone: {} {:.1f} {:.1f} {:.2f}".format(name, *started), flush=True)
        for method in options.methods:
            config.write_text(json.dumps(peer_config(method, base, (a, b))))
            own = measure(ours(method, base, (a, b), out), cap)
            peer = measure([options.mergekit, config, peer_out, "--no-copy-tokenizer", "--no-write-model-card"])
            sides = ["{:.1f} {:.1f} {:.2f}".format(*each) for each in (own, peer)]
            line = f"{method}: ours {sides[0]}, mergekit {sides[1]}, "
            line += f"{peer[0] / own[0]:.1f}× ({peer[1] / own[1]:.1f}× in CPU)"
            if method != "dare":
                line += ", " + difference(out, peer_out, (base, a, b), method == "ties")
            print(line, flush=True)
            for folder in (out, peer_out):
                shutil.rmtree(folder)


if __name__ == "__main__":
    main()
