"""Record the README's animation in a real JupyterLab: pick layers, prune them, and undo.

python -m scripts.animation [FILE]
"""

import io
import sys
from pathlib import Path

from PIL import Image, ImageDraw
from playwright.sync_api import Locator

from scripts.screenshots import SETUP
from tests.browser import driver

Point = tuple[float, float]
ARROW = [(0, 0), (0, 17), (4, 13), (7, 20), (10, 19), (7, 12), (12, 12)]
GLIDE = 6  # frames


class Film:
    """Each frame waits for the kernel, so the film is the same on a slow machine. The pointer is drawn on."""

    def __init__(self, lab: driver.Lab) -> None:
        self.lab, self.pointer = lab, (420.0, 420.0)
        self.frames: list[tuple[Image.Image, int]] = []

    def hold(self, milliseconds: int) -> None:
        self.lab.value("0")
        self.lab.page.wait_for_timeout(800)
        self.still = Image.open(io.BytesIO(self.lab.screen.screenshot())).convert("RGB")
        self._add(milliseconds)

    def point_at(self, control: Locator, across: float = 0.5) -> None:
        (x, y), (to_x, to_y) = self.pointer, self._place(control, across)
        for step in range(1, GLIDE + 1):
            self.pointer = x + (to_x - x) * step / GLIDE, y + (to_y - y) * step / GLIDE
            self._add(50 if step < GLIDE else 300)

    def slide(self, slider: Locator, amounts: list[float]) -> None:
        self.point_at(slider, float(slider.input_value()))
        for amount in amounts:
            slider.fill(str(amount))
            self.pointer = self._place(slider, amount)
            self.hold(180 if amount != amounts[-1] else 900)

    def save(self, path: Path) -> None:
        pictures, durations = zip(*self.frames, strict=True)
        pictures[0].save(path, save_all=True, append_images=pictures[1:], duration=durations, loop=0)

    def _place(self, control: Locator, across: float) -> Point:
        box, screen = control.bounding_box(), self.lab.screen.bounding_box()
        return box["x"] - screen["x"] + across * box["width"], box["y"] - screen["y"] + box["height"] / 2

    def _add(self, milliseconds: int) -> None:
        frame, (x, y) = self.still.copy(), self.pointer
        ImageDraw.Draw(frame).polygon([(x + dx, y + dy) for dx, dy in ARROW], fill="black", outline="white")
        self.frames.append((frame, milliseconds))


def record(lab: driver.Lab) -> Film:
    lab.show(SETUP)
    lab.open_tab("Prune")
    film = Film(lab)
    film.hold(1000)
    film.point_at(lab.row("layer4").locator(".wb-name"), 0.2)
    lab.pick("layer4")
    film.hold(800)
    film.slide(lab.field("Amount"), [0.55, 0.6, 0.65, 0.7, 0.75, 0.8])
    for label, within in (("Apply", lab.panel), ("Undo", lab.header)):
        film.point_at(within.get_by_role("button", name=label, exact=True))
        lab.click(label, within)
        film.hold(2500)
    return film


if __name__ == "__main__":
    with driver.temporary_lab(width=1100, height=1000) as lab:
        film = record(lab)
    film.save(Path(sys.argv[1] if sys.argv[1:] else driver.ROOT / "docs/images/screen.gif"))
