import json
import re

import pytest
from playwright.sync_api import expect

from tests.browser import driver

CELLS = [
    "import workbench\nfrom tests.models import *\nwb = workbench.Workbench(convnet(), images())\nwb",
    "workbench.open_checkpoint(convnet().state_dict())",
    "workbench.widgets.DiffView(workbench.diff(convnet(), convnet(1)))",
    "import time\nfrom workbench.base import progress\nprogress._QUIET_SECONDS = 0.01\n"
    "with progress.progress('Reading', 1) as advance:\n    time.sleep(0.2); advance()",
]

# As on a loaded machine, the models arrive during ipywidgets' last pause between two looks for them.
LATE_POLL = """const wait = setTimeout;
window.setTimeout = (work, delay, ...more) =>
    wait(work, delay === 100 && new Error().stack.includes("get_model") ? 2500 : delay, ...more)"""


@pytest.fixture
def own_lab(server, browser):
    """With a kernel of its own, to restart and to stop."""
    name = server.write_notebook(*CELLS)
    lab = driver.Lab(server, browser, name, height=2400)
    yield lab, server.folder / name
    lab.page.close()


def save(lab, path):
    lab.command("docmanager:save")
    return json.loads(path.read_text())["cells"]


def test_the_screen_outlives_its_kernel_in_the_page_and_in_the_file(own_lab):
    lab, path = own_lab
    for cell in range(len(CELLS)):
        lab.run(cell=cell)
    lab.pick("stem")
    lab.open_tab("Freeze")
    lab.click("Freeze")
    expect(lab.page.locator(".wb-saved:visible")).to_have_count(0)
    assert 'wb.freeze("stem")' in "".join(save(lab, path)[0]["outputs"][0]["data"]["text/plain"])

    lab.page.add_init_script(LATE_POLL)
    lab.page.reload()  # after which JupyterLab no longer knows the output's display id
    lab.wait_for_kernel()
    lab.pick("fc")
    lab.open_tab("Prune")
    lab.click("Apply")
    expect(lab.page.locator(".wb-saved").first).to_contain_text("wb.prune")

    def places():
        boxes = [part.bounding_box() for part in (lab.screen.locator(".wb-tree"), lab.panel)]
        return [(box["x"], box["y"] - boxes[0]["y"], box["width"], box["height"]) for box in boxes]

    before = places()
    lab.header.get_by_role("button", name="Fill the window").click()
    lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    expect(lab.header.locator(".wb")).to_have_attribute("data-closed", re.compile("Run the cells again"))
    assert places() == before
    expect(lab.page.locator(".wb-saved pre:visible")).to_contain_text('wb.freeze("stem")')
    expect(lab.page.locator(".wb-saved table:visible")).to_have_count(0)
    assert lab.header.locator(".wb").evaluate("header => header.inert")

    static, widget = (output["data"] for output in save(lab, path)[0]["outputs"])
    assert "".join(widget["text/plain"]) == ""  # GitHub has only these two to show, so no older model is beside it
    assert "text/html" not in widget
    assert 'wb.prune("fc", amount=0.5)  # by a click' in "".join(static["text/plain"])

    lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    lab.page.reload()
    lab.wait_for_kernel()
    views = lab.page.locator(".wb-saved:visible")
    expect(views).to_have_count(3)
    expect(views.first.get_by_role("row").filter(has_text="stem").first).to_contain_text("frozen")
    expect(views.first.get_by_role("row").filter(has_text="fc")).to_contain_text("44%")
    expect(views.first).to_contain_text('wb.freeze("stem")  # by a click')
    errors = lab.page.get_by_text("model not found")
    expect(errors).to_have_count(3)
    expect(errors.locator("visible=true")).to_have_count(0)
