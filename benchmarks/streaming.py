"""Times `workbench apply` under a memory cap, beside copying the same files. Linux only.

python -m benchmarks.streaming FOLDER [--gigabytes 1 10] [--recipes global cut ...] [--verify]

FOLDER needs room for twice the largest size. The checkpoints are bfloat16 Llamas with random weights.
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
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

import workbench

INPUTS = {"input_ids": torch.zeros(1, 8, dtype=torch.long)}
# The command itself, followed by its peak resident memory. getrusage would count its parent's too.
COMMAND = (
    "import sys, time; from workbench.cli import main; started = time.perf_counter(); assert not main(sys.argv[1:]); "
    "print(time.perf_counter() - started, open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
)


def cut(wb):
    wb.remove("model.layers.1")
    wb.slim(amount=0.25, only="MLP units")


RECIPES = {
    "global": lambda wb: wb.prune(amount=0.5, scope="global"),
    "layer": lambda wb: wb.prune(amount=0.5),
    "2:4": lambda wb: wb.prune(pattern="2:4"),
    "cut": cut,
    "cut+global": lambda wb: (cut(wb), wb.prune(amount=0.5, scope="global")),
}


def weightless(**sizes):
    with torch.device("meta"):
        return LlamaForCausalLM(LlamaConfig(num_key_value_heads=8, **sizes)).eval()


def of_size(gigabytes):
    layers = max(round((gigabytes - 0.262) / 0.1216), 2)
    return weightless(vocab_size=32000, hidden_size=2048, intermediate_size=8192, num_hidden_layers=layers)


def write_checkpoint(model, folder):
    """Each tensor is a stretch of the same noise, with a scale for each row, as trained weights have."""
    torch.manual_seed(0)
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    noise = torch.randn(max(shape.numel() for shape in shapes.values()) + len(shapes)).bfloat16()
    names, weight_map = list(shapes), {}
    model.config.save_pretrained(folder)
    for start in range(0, len(names), 72):
        tensors = {}
        for number, name in enumerate(names[start : start + 72], start):
            scales = (0.02 * (0.2 * torch.randn(shapes[name][0], 1)).exp()).bfloat16()
            tensors[name] = (noise[number:][: shapes[name].numel()].view(len(scales), -1) * scales).view(shapes[name])
        save_file(tensors, folder / f"part-{start}.safetensors")
        weight_map |= dict.fromkeys(tensors, f"part-{start}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    for file in folder.iterdir():
        sync(file)
    return 2 * max(shape.numel() for shape in shapes.values())


def sync(file):
    with file.open("rb+") as opened:
        os.fsync(opened.fileno())


def copy(source, out):
    """As `cp` does, and like `workbench apply` it waits until the data is on the disk."""
    started = time.perf_counter()
    out.mkdir()
    for file in source.iterdir():
        sync(Path(shutil.copyfile(file, out / file.name)))
    seconds = time.perf_counter() - started
    shutil.rmtree(out)
    return seconds


def apply(recipe, source, out, cap):
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", COMMAND, "apply", recipe, source, out, "--quiet"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (cap, cap)),
        stdout=subprocess.PIPE,
        check=True,
    )
    working, kilobytes = done.stdout.split()[-2:]
    return time.perf_counter() - started, float(working), int(kilobytes) * 1024


def verify(edit, source, out):
    wb = workbench.Workbench(LlamaForCausalLM.from_pretrained(source, dtype=torch.bfloat16), INPUTS)
    edit(wb)
    expected, found = wb.model.state_dict(), workbench.open_checkpoint(out)
    assert expected.keys() == found.keys()
    assert all(torch.equal(found[name].view(torch.int16), each.view(torch.int16)) for name, each in expected.items())


def time_opening():
    sizes = {"vocab_size": 128256, "hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}
    model = weightless(num_hidden_layers=80, **sizes)
    for label, inputs in (("without inputs", None), ("with inputs", INPUTS), ("with inputs, again", INPUTS)):
        started, processor = time.perf_counter(), time.process_time()
        repr(workbench.Workbench(model, inputs))
        wall, used = time.perf_counter() - started, time.process_time() - processor
        print(f"Opening a Llama of 80 layers {label}: {wall:.2f} s ({used:.2f} s of processor time)")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--gigabytes", type=float, nargs="*", default=[1, 10])
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--verify", action="store_true", help="also make each edit in memory, and compare the bits")
    options = parser.parse_args()
    time_opening()
    print("  GB recipe       copy s  apply s  after imports  ratio  peak GB  cap GB")
    for gigabytes in options.gigabytes:
        with tempfile.TemporaryDirectory(dir=options.folder) as name:
            source, out, recipe = (Path(name) / each for each in ("source", "out", "recipe.yaml"))
            cap = 10**9 + 3 * write_checkpoint(of_size(gigabytes), source)
            for label in options.recipes:
                wb = workbench.Workbench(of_size(gigabytes), INPUTS if "cut" in label else None, weights=source)
                RECIPES[label](wb)
                wb.recipe.save(recipe)
                copying = copy(source, out)
                seconds, working, peak = apply(recipe, source, out, cap)
                print(
                    f"{gigabytes:4g} {label:11} {copying:7.1f} {seconds:8.1f} {working:14.1f} {seconds / copying:6.1f} "
                    f"{peak / 1e9:8.2f} {cap / 1e9:7.2f}",
                    flush=True,
                )
                if options.verify:
                    verify(RECIPES[label], source, out)
                shutil.rmtree(out)


if __name__ == "__main__":
    main()
