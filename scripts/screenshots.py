"""Click through the quick start in a real JupyterLab, and take the manual's screenshots.

python -m scripts.screenshots [FOLDER]
"""

import sys
from pathlib import Path

from tests.browser import driver

SETUP = """import timm, torch, workbench
wb = workbench.Workbench(timm.create_model("resnet18.a1_in1k", pretrained=True), torch.randn(1, 3, 224, 224))
wb"""


def take(lab: driver.Lab, folder: Path) -> None:
    def shoot(name: str) -> None:
        lab.page.mouse.move(0, 0)
        lab.page.wait_for_timeout(1500)
        lab.screen.screenshot(path=folder / f"{name}.png")

    lab.show(SETUP)
    lab.pick("layer2")
    lab.open_tab("Freeze")
    lab.click("Freeze all before")
    lab.open_tab("Replace")
    lab.click("Replace head")
    lab.open_tab("Rates")
    lab.field("Layer decay").fill("0.75")
    lab.click("Apply")
    lab.open_tab("Prune")
    lab.pick("layer3")
    lab.field("Amount").fill("0.3")
    lab.click("Apply")
    lab.set_theme("Dark")
    lab.open_tab("Rates")
    shoot("rates-dark")


if __name__ == "__main__":
    with driver.temporary_lab() as lab:
        take(lab, Path(sys.argv[1] if sys.argv[1:] else driver.ROOT / "docs/images"))
