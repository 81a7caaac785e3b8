"""DistilBERT in int8 from `wb.export`, beside ONNX Runtime's own dynamic quantizer and float32 PyTorch.

    python -m benchmarks.integer_onnx FOLDER [--threads 1]

FOLDER is that of `benchmarks.quality`, with the reviews. Accuracy is on those that the model has never seen.
"""

import argparse
import copy
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import onnx
import onnxruntime
import torch
from onnxruntime.quantization import quantize_dynamic

from benchmarks import quality_tasks
from workbench import Workbench

DYNAMIC = {"input_ids": {0: "batch", 1: "length"}}
ROUNDS = 15


class Session:
    """An ONNX file that is called like the model."""

    def __init__(self, path):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # or idle threads slow the next row
        self.session, self.size = onnxruntime.InferenceSession(path, options), path.stat().st_size

    def __call__(self, **inputs):
        [logits] = self.session.run(["logits"], {name: each.numpy() for name, each in inputs.items()})
        return SimpleNamespace(logits=torch.from_numpy(logits))


def to_int8(wb):
    print(wb.quantize(bits=8, activations=True).summary)
    print(wb.quantize("kind:embedding", bits=8).summary)


@torch.no_grad()
def print_table(rows):
    """Rows are a name, a model, a batch and a score. The first is the baseline.

    They take turns, and the least time counts. With one thread that is CPU time, which other jobs hardly change.
    """
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    batch, length = rows[0][2]["input_ids"].shape
    times = {(name, count): [] for count in (batch, 1) for name, *_ in rows}
    for _ in range(ROUNDS):
        for name, model, inputs, _ in rows:
            for count in (batch, 1, 1, 1):
                start = clock()
                model(**{key: each[:count] for key, each in inputs.items()})
                times[name, count].append(clock() - start)
    print(f"PyTorch {torch.__version__}, ONNX Runtime {onnxruntime.__version__}, {torch.get_num_threads()} threads")
    print(f"| Model | Accuracy | MB | Smaller | ms, {batch} × {length} tokens | Faster | ms, 1 × {length} | Faster |")
    sizes = {
        name: getattr(model, "size", None) or sum(p.nbytes for p in model.parameters()) for name, model, *_ in rows
    }
    first = rows[0][0]
    for name, _, _, score in rows:
        cells = [
            name,
            f"{score:.2f}" if score else "",
            f"{sizes[name] / 1e6:.1f}",
            f"{sizes[first] / sizes[name]:.1f}×",
        ]
        for count in (batch, 1):
            cells += [
                f"{1e3 * min(times[name, count]):.1f}",
                f"{min(times[first, count]) / min(times[name, count]):.2f}×",
            ]
        print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    task = quality_tasks.sentiment(options.folder, "cpu", unseen=True)
    wb = Workbench(copy.deepcopy(task.model), {name: each[:2] for name, each in task.inputs.items()})
    with tempfile.TemporaryDirectory() as folder:
        floats, theirs, ours = (Path(folder) / f"{name}.onnx" for name in ("floats", "theirs", "ours"))
        wb.export(floats, dynamic=DYNAMIC)
        graph = onnx.load(floats)
        del graph.graph.value_info[:]  # the quantizer transposes weights, and leaves their old shapes in there
        quantize_dynamic(graph, theirs)
        to_int8(wb)
        print(wb.export(ours, dynamic=DYNAMIC))
        scored = {"`quantize_dynamic`": Session(theirs), "`wb.quantize`": Session(ours)}
        rows = [("PyTorch, float32", task.model, task.inputs, task.score(task.model))]
        rows.append(("ONNX, float32", Session(floats), task.inputs, None))
        print_table(rows + [(name, model, task.inputs, task.score(model)) for name, model in scored.items()])


if __name__ == "__main__":
    main()
