"""What `wb.watch` costs while ResNet-18 trains, with the whole screen being drawn.

    python benchmarks/watching.py [--device cuda] [--batch 32] [--size 64] [--seconds 40]

Hooks before and after the watcher's own time it directly. A comparison of two runs could not resolve 1%.
"""

import argparse
import time

import torch
import torchvision

import workbench
from workbench.widgets import Screen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--size", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=40)
    options = parser.parse_args()

    model = torchvision.models.resnet18().to(options.device)
    images = torch.randn(options.batch, 3, options.size, options.size, device=options.device)
    labels = torch.randint(1000, (options.batch,), device=options.device)
    wb = workbench.Workbench(model, images[:1])
    wb.set_rates(1e-3, layer_decay=0.8)
    wb.attach(optimizer := torch.optim.AdamW(wb.param_groups()))
    screen = Screen(wb)
    for component in list(screen.tree.live.components):
        component.on_shown()

    def clock() -> float:
        if options.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def step() -> None:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    def note_times_in(times: list[float]) -> None:
        optimizer.register_step_pre_hook(lambda *_: times.append(clock()))
        optimizer.register_step_post_hook(lambda *_: times.append(clock()))

    step()
    note_times_in(entered := [])
    watcher = wb.watch()
    note_times_in(left := [])
    start = clock()
    while clock() - start < options.seconds:
        step()
    watching = sum(left) - sum(entered)
    training = clock() - start - watching
    print("| Steps | Each | Samples | Watching, as a share of step time |\n|---|---|---|---|")
    each = f"{1000 * training / watcher.steps:.0f} ms"
    print(f"| {watcher.steps} | {each} | {len(watcher.samples)} | {watching / training:.2%} |")


if __name__ == "__main__":
    main()
