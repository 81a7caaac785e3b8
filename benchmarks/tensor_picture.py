"""How long a tensor of 100 M values takes to open as a heat map, in a real JupyterLab.

python -m benchmarks.tensor_picture
"""

import statistics

from benchmarks.widget import first_paint
from tests.browser import driver

SETUP = """
import safetensors.torch, time, torch, workbench
from workbench.widgets import picturing

model = torch.nn.Linear(10_000, 10_000, bias=False)
model.weight.data[1234, 5678] = 1
safetensors.torch.save_file(model.state_dict(), "large.safetensors")
torch.save(model.state_dict(), "large.pth")
wb = workbench.Workbench(model)

def timed(answer):
    def reply(panel, question):
        found = answer(panel, question)
        seconds.setdefault(started, time.process_time() - started)
        return found
    return reply

picturing.PicturingPanel.answer = timed(picturing.PicturingPanel.answer)
"""
# The write makes sure that no statistics are remembered from the last time.
CASES = {
    "a model": "model.weight.data[0, 0] += 1e-3; wb",
    "a safetensors file": 'workbench.open_checkpoint("large.safetensors")',
    "a torch.save file": 'workbench.open_checkpoint("large.pth")',
}
DRAWN = '.wb-picture[data-window="0 10000 0 10000"]'


def main(lab: driver.Lab) -> None:
    lab.run(SETUP)
    for name, code in CASES.items():
        lab.run("seconds = {}")
        wall = first_paint(lab, f"started = time.process_time(); {code}", DRAWN, 5) / 1000
        kernel = statistics.median(lab.value("list(seconds.values())"))
        print(f"From {name}: {wall:.2f} s from running the cell to the heat map, {kernel:.2f} s of kernel CPU time")


if __name__ == "__main__":
    with driver.temporary_lab() as lab:
        main(lab)
