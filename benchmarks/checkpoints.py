"""Time and memory to open, list, measure and compare large checkpoints, beside PyTorch and safetensors.

python -m benchmarks.checkpoints FOLDER [--gigabytes 10] [--formats safetensors torch] [--only open] [--sparse]

It writes two files of that size into FOLDER for each format in turn, and deletes them. Every case runs in a process of
its own, after its imports. Memory is the growth of the peak resident size, so this needs Linux.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas  # noqa: F401  (so that no case pays for importing it)
import safetensors
import torch

import workbench
import workbench.views.checkpoint_outline
from benchmarks.memory import watch_peak
from workbench.checkpoints.formats.safetensors_file import write_safetensors
from workbench.checkpoints.stored import in_memory

WIDTH, HIDDEN, WORDS = 2048, 5632, 32_000
BLOCK = {
    **{f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"},
    **{"mlp.gate_proj": (HIDDEN, WIDTH), "mlp.up_proj": (HIDDEN, WIDTH), "mlp.down_proj": (WIDTH, HIDDEN)},
    **{"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)},
}


def shapes_for(gigabytes):
    """Those of a Llama with as many blocks as make that size in float32."""
    block_size = sum(torch.Size(shape).numel() for shape in BLOCK.values())
    count = max(1, round((gigabytes * 1e9 / 4 - 2 * WORDS * WIDTH) / block_size))
    blocks = {f"model.layers.{n}.{name}.weight": shape for n in range(count) for name, shape in BLOCK.items()}
    return {"model.embed_tokens.weight": (WORDS, WIDTH), **blocks, "lm_head.weight": (WORDS, WIDTH)}


def write_holes(path, kind, shapes):
    """A file of the same size whose tensor data is holes. It takes no disk, and is just as good for opening."""
    if kind == "torch":
        with torch.serialization.skip_data():
            return torch.save({name: torch.empty(shape) for name, shape in shapes.items()}, path)
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 4 * torch.Size(shape).numel()
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


def write(path, kind, shapes, seed):
    """Each tensor has a storage of its own over the same random values, so that writing needs little memory."""
    values = torch.randn(WORDS * WIDTH + len(shapes), generator=torch.Generator().manual_seed(seed)).numpy()
    tensors = {
        name: torch.from_numpy(values[start : start + torch.Size(shape).numel()]).view(shape)
        for start, (name, shape) in enumerate(shapes.items())
    }
    if kind == "torch":
        torch.save(tensors, path)
    else:
        write_safetensors(path, {name: in_memory(tensor) for name, tensor in tensors.items()}, {"format": "pt"})


def mapped(path):
    return torch.load(path, mmap=True, weights_only=True)


def listed_by_safetensors(path):
    with safetensors.safe_open(path, "pt") as file:
        return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118


def statistics_by_torch(path):
    return [
        ((t == 0).sum(), t.isnan().sum(), t.isinf().sum(), t.aminmax(), torch.std_mean(t))
        for t in mapped(path).values()
    ]


def diff_by_torch(a, b):
    return [
        ((y - x).norm() / x.norm(), x.flatten() @ y.flatten() / y.norm(), ((x == 0) != (y == 0)).sum())
        for x, y in zip(mapped(a).values(), mapped(b).values(), strict=True)
    ]


CASES = {
    "open: open_checkpoint(path).shapes": lambda a, b: workbench.open_checkpoint(a).shapes,
    "open: torch.load(mmap=True)": lambda a, b: {name: tensor.shape for name, tensor in mapped(a).items()},
    "open: safetensors.safe_open": lambda a, b: listed_by_safetensors(a),
    "statistics: checkpoint.table()": lambda a, b: workbench.open_checkpoint(a).table(),
    "statistics: a loop over torch.load(mmap=True)": lambda a, b: statistics_by_torch(a),
    "diff: workbench.diff(a, b)": workbench.diff,
    "diff: a loop over torch.load(mmap=True)": diff_by_torch,
}


def run_case(name, a, b):
    """Opening is quick, so it is repeated, and both the first time and the best are given."""
    torch.set_num_threads(1)
    peak, times = watch_peak(), []
    for _ in range(9 if name.startswith("open") else 1):
        started = time.process_time()
        CASES[name](a, b)
        times.append(time.process_time() - started)
    print(json.dumps([times[0], min(times), peak()]))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--gigabytes", type=float, default=10)
    parser.add_argument("--formats", nargs="+", choices=["safetensors", "torch"], default=["safetensors", "torch"])
    parser.add_argument("--only", nargs="+", default=[""], help="run the cases whose names contain any of these")
    parser.add_argument("--sparse", action="store_true", help="write holes, which read as zeros, in place of values")
    parser.add_argument("--case", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.case:
        return run_case(*options.case)
    shapes = shapes_for(options.gigabytes)
    for kind in options.formats:
        names = [name for name in CASES if any(text in name for text in options.only)]
        names = [name for name in names if kind == "safetensors" or "safe_open" not in name]
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            paths = [Path(folder) / f"{name}.{'pth' if kind == 'torch' else kind}" for name in "ab"]
            for seed, path in enumerate(paths if any(name.startswith("diff") for name in names) else paths[:1]):
                write_holes(path, kind, shapes) if options.sparse else write(path, kind, shapes, seed)
            size, largest = paths[0].stat().st_size / 1e9, 4 * WORDS * WIDTH / 1e6
            print(f"{kind}: {size:.1f} GB, {len(shapes)} tensors, the largest of {largest:.0f} MB. Processor time:")
            for name in names:
                command = [sys.executable, "-m", __spec__.name, folder, "--case", name, *map(str, paths)]
                first, best, memory = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
                taken = (
                    f"{1000 * first:.1f} ms, then {1000 * best:.1f} ms" if name.startswith("open") else f"{best:.1f} s"
                )
                print(f"  {name:48}{taken:>24}{memory / 1e6:10,.0f} MB", flush=True)


if __name__ == "__main__":
    main()
