"""Training at the rate that `wb.find_rate` suggests, against a grid and against torch-lr-finder's suggestion.

    python benchmarks/rate_finder.py TEXT_FILE [--seeds 0 1 2] [--constant]

Each run has a warm-up and a cosine decay, or with --constant neither. The figure is the loss on held-out data.
"""

import argparse
import contextlib
import copy
import io
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader

import workbench
from workbench.training import WarmupCosine

Batch = tuple[Tensor, Tensor]


@dataclass
class Task:
    model: nn.Module
    optimizer: Callable[[list[dict]], torch.optim.Optimizer]
    batches: list[Batch]  # one run
    held_out: Batch
    grid: tuple[float, float]


def drawn(inputs: Tensor, targets: Tensor, steps: int, size: int) -> list[Batch]:
    return [(inputs[rows], targets[rows]) for rows in torch.randint(len(inputs), (steps, size))]


def digits() -> Batch:
    images, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels))
    return torch.tensor(images, dtype=torch.float32).view(-1, 1, 8, 8)[order] / 16, torch.tensor(labels)[order]


def mlp_task(text: bytes) -> Task:
    images, labels = digits()
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    batches = drawn(images[:1200], labels[:1200], 300, 32)
    held_out = images[1200:], labels[1200:]
    return Task(model, lambda groups: torch.optim.SGD(groups, momentum=0.9), batches, held_out, (1e-2, 1))


def fine_tuning_task(text: bytes) -> Task:
    """A CNN that was trained on the digits 0 to 4 gets a new head for 5 to 9."""
    images, labels = digits()
    stages = [(nn.Conv2d(i, o, 3, s, 1), nn.BatchNorm2d(o), nn.ReLU()) for i, o, s in ((1, 16, 1), (16, 32, 2))]
    model = nn.Sequential(*stages[0], *stages[1], nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(128, 5))
    old = labels < 5
    first = Task(model, torch.optim.AdamW, drawn(images[old], labels[old], 150, 32), (images[old], labels[old]), (0, 0))
    model = trained(first, 1e-2, constant=False)
    model[-1].reset_parameters()
    images, labels = images[~old], labels[~old] - 5
    batches = drawn(images[:400], labels[:400], 100, 16)
    return Task(model, torch.optim.AdamW, batches, (images[400:], labels[400:]), (1e-3, 1))


class CharacterModel(nn.Module):
    def __init__(self, width: int = 48, length: int = 24) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(128, width), nn.Embedding(length, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 2, 2 * width, 0.0, batch_first=True, norm_first=True) for _ in range(2)
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 128)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.tokens(tokens) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1])
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return self.head(self.norm(hidden)).mT


def text_task(text: bytes) -> Task:
    windows = torch.tensor(list(text)).clamp(max=127).unfold(0, 25, 24)
    batches = drawn(windows[:-400, :-1], windows[:-400, 1:], 200, 16)
    return Task(CharacterModel(), torch.optim.AdamW, batches, (windows[-400:, :-1], windows[-400:, 1:]), (1e-3, 1e-1))


TASKS = {"MLP, SGD": mlp_task, "CNN fine-tune, AdamW": fine_tuning_task, "Transformer, AdamW": text_task}


def loss(model: nn.Module, batch: Batch) -> Tensor:
    return functional.cross_entropy(model(batch[0]), batch[1])


def fresh(task: Task, rate: float) -> tuple[nn.Module, torch.optim.Optimizer]:
    model = copy.deepcopy(task.model).train()
    return model, task.optimizer([{"params": list(model.parameters()), "lr": rate}])


def trained(task: Task, rate: float, constant: bool) -> nn.Module:
    model, optimizer = fresh(task, rate)
    schedule = None if constant else WarmupCosine(optimizer, len(task.batches), warmup=len(task.batches) // 10)
    for batch in task.batches:
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()
        if schedule is not None:
            schedule.step()
    return model.eval()


def score(task: Task, rate: float, constant: bool) -> float:
    return loss(trained(task, rate, constant), task.held_out).nan_to_num(math.inf).item()


def ours(task: Task) -> float:
    model, optimizer = fresh(task, 1e-3)
    wb = workbench.Workbench(model)
    wb.attach(optimizer)
    return wb.find_rate(task.batches, loss=loss).suggestion


def peer(task: Task) -> float:
    """Its defaults, over the same range and batches."""
    from torch_lr_finder import LRFinder

    finder = LRFinder(*fresh(task, 1e-7), nn.CrossEntropyLoss())
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        finder.range_test(DataLoader(task.batches, batch_size=None))
        return finder.plot(ax=Figure().subplots())[1]


def grid_of(task: Task) -> list[float]:
    """Three rates to a decade."""
    low, high = task.grid
    return np.geomspace(low, high, round(3 * math.log10(high / low)) + 1).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--constant", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    text = options.text.read_bytes()[:400_000]

    print("| Task | Best of the grid | `find_rate` | torch-lr-finder |\n|---|---|---|---|")
    for name, make in TASKS.items():
        runs = []
        for seed in options.seeds:
            torch.manual_seed(seed)
            task = make(text)
            rates = [*grid_of(task), ours(task), peer(task)]
            runs.append([(rate, score(task, rate, options.constant)) for rate in rates])
        rates, losses = np.array(runs).transpose(2, 0, 1)
        columns = (losses[:, :-2].mean(0).argmin(), -2, -1)
        spans = [" to ".join(dict.fromkeys(f"{r:.2g}" for r in (min(rates[:, c]), max(rates[:, c])))) for c in columns]
        cells = [f"{losses[:, column].mean():.3f} at {span}" for column, span in zip(columns, spans, strict=True)]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
