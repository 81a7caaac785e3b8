"""What `wb.watch` and `watcher.steer` cost while a model trains, with the whole screen being drawn.

    python benchmarks/watching.py [--model resnet18|mlp] [--device cuda] [--batch 32] [--size 64] [--seconds 60]
                                  [--cpu-time]

Hooks just around the optimizer's own work time the rest of its step directly, with and without a watcher.
Whole steps could not resolve 1%. The first three steps, with the first drawings, are left out.
`--cpu-time` is for a busy machine.
"""

import argparse
import asyncio
import time

import torch
import torchvision
from torch import nn

import workbench
from workbench.training import Watcher
from workbench.widgets import Screen
from workbench.widgets.kernel import kernel

WARM_UP = 3


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="resnet18", choices=["resnet18", "mlp"])
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--size", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--cpu-time", action="store_true", help="use one thread, and count its CPU time")
    options = parser.parse_args()

    if options.cpu_time:
        torch.set_num_threads(1)
        time.perf_counter = time.process_time  # for the watcher's pacing too
    if options.model == "mlp":
        model = nn.Sequential(nn.Flatten(), nn.Linear(3 * options.size**2, 32), nn.ReLU(), nn.Linear(32, 1000))
    else:
        model = torchvision.models.resnet18()
    model.to(options.device)
    images = torch.randn(options.batch, 3, options.size, options.size, device=options.device)
    labels = torch.randint(1000, (options.batch,), device=options.device)
    wb = workbench.Workbench(model, images[:1])
    wb.set_rates(1e-3, layer_decay=0.8)
    wb.attach(optimizer := torch.optim.AdamW(wb.param_groups()))
    screen = Screen(wb)
    for component in list(screen.tree.live.components):
        component.on_shown()
    kernel().busy = True  # as while a cell runs

    def clock() -> float:
        if options.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    own_work: list[float] = []
    optimizer.register_step_pre_hook(lambda *_: own_work.append(-clock()))
    optimizer.register_step_post_hook(lambda *_: own_work.append(own_work.pop() + clock()))

    async def train(watcher: Watcher | None, seconds: float) -> tuple[float, float]:
        """The mean time of a step, and of what surrounds the optimizer's own work."""
        steps, start, around = 0, clock(), 0.0
        while steps <= WARM_UP or clock() - start < seconds:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            before = clock()
            optimizer.step()
            if watcher is not None:
                await watcher.steer()
            around += clock() - before - own_work.pop()
            if (steps := steps + 1) == WARM_UP:
                start, around = clock(), 0.0
        return (clock() - start) / (steps - WARM_UP), around / (steps - WARM_UP)

    _, anyway = await train(None, options.seconds / 10)
    step, around = await train(watcher := wb.watch(), options.seconds)
    cost = around - anyway
    print("| Steps | Each | Samples | Watching and steering, as a share of step time |\n|---|---|---|---|")
    print(f"| {watcher.steps} | {1000 * (step - cost):.1f} ms | {len(watcher.samples)} | {cost / (step - cost):.2%} |")


if __name__ == "__main__":
    asyncio.run(main())
