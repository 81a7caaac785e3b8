"""First paint beside ipytree, and the delay of each interaction, in a real JupyterLab.

python -m benchmarks.widget
"""

import statistics

from tests.browser import driver

SETUP = """
import ipytree, torch, workbench, workbench.widgets
from torch import nn

def make(modules):
    block = lambda: nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 8))
    return nn.Sequential(*(block() for _ in range(modules // 5)))

def node(name, module):
    children = [node(*child) for child in module.named_children()]
    return ipytree.Node(f"{name} {type(module).__name__}", children, opened=name == "model")
"""

# From the command that runs the cell to the frame after the first row exists.
FIRST_PAINT = """async ([code, selector]) => {
    const notebook = jupyterapp.shell.currentWidget.content;
    notebook.activeCellIndex = 0;
    notebook.activeCell.model.sharedModel.setSource(code);
    const start = performance.now();
    window.running = jupyterapp.commands.execute("notebook:run-cell");
    while (!document.querySelector(selector)) await new Promise(requestAnimationFrame);
    await new Promise((done) => setTimeout(done));
    return performance.now() - start;
}"""

# From the event to the end of the next frame, for each of 30 events.
INTERACT = """async (kind) => {
    const viewport = document.querySelector(".wb-viewport");
    const slider = document.querySelector(".wb-holder input[type=range]");
    const act = {
        scroll: (n) => (viewport.scrollTop = ((n * 7) % 30) / 30 * viewport.scrollHeight),
        select(n) {
            const clientY = viewport.getBoundingClientRect().top + 30 + 22 * (n % 10);
            viewport.dispatchEvent(new MouseEvent("click", { clientY, bubbles: true, detail: 1 }));
        },
        slider(n) {
            slider.value = n / 30;
            slider.dispatchEvent(new Event("input", { bubbles: true }));
        },
    }[kind];
    const times = [];
    for (let n = 1; n <= 30; n++) {
        const start = performance.now();
        act(n);
        await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
        times.push(performance.now() - start);
        await new Promise((done) => setTimeout(done, 100));
    }
    return times;
}"""


def first_paint(lab: driver.Lab, code: str, selector: str, repeats: int) -> float:
    times = []
    for _ in range(repeats):
        lab.run("pass", cell=0)
        lab.page.locator(selector).first.wait_for(state="detached")
        times.append(lab.page.evaluate(FIRST_PAINT, [code, selector]))
        lab.finish()
        lab.page.wait_for_timeout(1000)
        lab.value("0")  # the kernel has answered every message
    return statistics.median(times)


def main(lab: driver.Lab) -> None:
    lab.page.set_default_timeout(600_000)
    lab.run(SETUP)
    for modules in (1_000, 50_000):
        lab.run(f"model = make({modules})")
        new = first_paint(lab, "workbench.Workbench(model)", '.wb [role="treeitem"]', 1)  # it also takes the baseline
        ours = first_paint(lab, "workbench.Workbench(model)", '.wb [role="treeitem"]', 5)
        print(f"{modules:,} modules: first paint {ours:.0f} ms, and {new:.0f} ms for a new model", flush=True)
        lab.open_tab("Prune")
        for kind in ("slider", "scroll", "select"):
            times = lab.page.evaluate(INTERACT, kind)
            print(f"  {kind}: median {statistics.median(times):.0f} ms, slowest {max(times):.0f} ms", flush=True)
        if modules == 1_000:
            ours_at_1000 = ours
    lab.show("workbench.Workbench(make(5000), torch.zeros(1, 8))")
    for mode in ("Tree", "Flow"):
        lab.click(mode, within=lab.screen)
        lab.page.locator(".wb-lanes" if mode == "Flow" else '[role="treeitem"]').first.wait_for()
        times = lab.page.evaluate(INTERACT, "scroll")
        print(f"{mode} of 5,000 modules, scroll: median {statistics.median(times):.0f} ms, slowest {max(times):.0f} ms")
    lab.run("model = make(1000)")
    peer = first_paint(
        lab, "ipytree.Tree([node('model', model)])", ".jstree-children .jstree-children .jstree-anchor", 3
    )
    print(f"ipytree at 1,000 modules: {peer:.0f} ms, which is {peer / ours_at_1000:.1f}× ours")


if __name__ == "__main__":
    with driver.temporary_lab() as lab:
        main(lab)
