"""A real Jupyter server and Chromium, for the browser tests, the screenshots and the widget benchmark."""

import contextlib
import itertools
import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import nbformat
from playwright.sync_api import expect, sync_playwright

ROOT = Path(__file__).parents[2]
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
PATIENCE = 120_000
_numbers = itertools.count()

expect.set_options(timeout=30_000)


def find_chromium():
    return next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_chromium(), args=FLAGS)


class Server:
    """`workbench lab` on a free loopback port, or another `command` that takes Jupyter's options."""

    def __init__(self, folder, command=None, environment=None):
        self.folder, self.token = Path(folder), secrets.token_hex(8)
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        home = self.folder / ".jupyter"
        notices = home / "lab/user-settings/@jupyterlab/apputils-extension/notification.jupyterlab-settings"
        notices.parent.mkdir(parents=True, exist_ok=True)
        notices.write_text('{"fetchNews": "false", "checkForUpdates": false}')
        settings = {"JUPYTER_TOKEN": self.token, "JUPYTER_CONFIG_DIR": str(home), "JUPYTER_RUNTIME_DIR": str(home)}
        settings |= {"IPYTHONDIR": str(home), "PYTHONPATH": str(ROOT), **(environment or {})}
        if command is None:
            command = [sys.executable, "-m", "workbench", "lab", str(folder), "--LabApp.expose_app_in_browser=True"]
            command += ["--LabApp.extension_manager=readonly"]
        self.log = home / "log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, "--no-browser", f"--port={port}"],
                env=os.environ | settings,
                stdout=log,
                stderr=log,
                cwd=folder,
            )
        deadline = time.monotonic() + PATIENCE / 1000
        while True:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                return
            assert self.process.poll() is None, self.log.read_text()
            assert time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.2)

    def request(self, path, method="GET"):
        request = urllib.request.Request(
            self.url + path, headers={"Authorization": f"token {self.token}"}, method=method
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return json.loads(response.read() or "null")

    def write_notebook(self, *cells):
        name = f"test-{next(_numbers)}.ipynb"
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
        nbformat.write(notebook, self.folder / name)
        return name

    def close(self):
        self.process.terminate()
        try:
            self.process.wait(20)
        except subprocess.TimeoutExpired:
            self.process.kill()


class Lab:
    """One notebook in JupyterLab. `show` runs code in a cell, and `value` asks the kernel without running a cell."""

    def __init__(self, server, browser, name=None, width=1240, height=900, route=None):
        self.server, self.errors = server, []
        self.page = browser.new_page(viewport={"width": width, "height": height})
        self.page.set_default_timeout(PATIENCE)
        self.page.on("pageerror", lambda error: self.errors.append(error.stack or str(error)))
        name = name or server.write_notebook("", "", "")
        route = route or f"lab/workspaces/w{next(_numbers)}/tree"
        self.page.goto(f"{server.url}/{route}/{name}?token={server.token}")
        self.wait_for_kernel()
        self.page.evaluate("jupyterapp.shell.collapseLeft()")

    def wait_for_kernel(self):
        kernel = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
        self.page.wait_for_function(f"{kernel}?.connectionStatus === 'connected'")
        self.page.evaluate(f"{kernel}.info")

    def start(self, code=None, cell=0):
        """Run a cell, with new code if it is given, and do not wait for it."""
        self.page.evaluate(
            """([code, index]) => {
                const notebook = jupyterapp.shell.currentWidget.content;
                notebook.activeCellIndex = index;
                if (code !== null) notebook.activeCell.model.sharedModel.setSource(code);
                window.running = jupyterapp.commands.execute("notebook:run-cell");
            }""",
            [code, cell],
        )

    def finish(self, cell=0):
        """Wait for the cell, and return its text output."""
        script = "async n => { await running; return jupyterapp.shell.currentWidget.content.widgets[n].model.toJSON() }"
        outputs = self.page.evaluate(script, cell).get("outputs", [])
        for output in outputs:
            assert output["output_type"] != "error", re.sub(r"\x1b\[.*?m", "", "\n".join(output["traceback"][-4:]))
        return "".join(output.get("text", "") for output in outputs)

    def run(self, code=None, cell=1):
        self.start(code, cell)
        return self.finish(cell)

    def show(self, code, cell=0):
        """Run a cell that ends in a widget, and wait until that is drawn."""
        self.run(code, cell)
        self.page.locator(".jp-Cell").nth(cell).locator(".wb").first.wait_for()

    def value(self, expression):
        """The JSON value of a Python expression."""
        reply = self.page.evaluate(
            """async value => {
                const kernel = jupyterapp.shell.currentWidget.sessionContext.session.kernel;
                const reply = await kernel.requestExecute({code: "", silent: true, user_expressions: {value}}).done;
                return reply.content.user_expressions.value;
            }""",
            f"__import__('IPython').display.Pretty(__import__('json').dumps({expression}))",
        )
        assert reply["status"] == "ok", reply
        return json.loads(reply["data"]["text/plain"])

    def expect_value(self, expression, wanted):
        deadline = time.monotonic() + 30
        while (found := self.value(expression)) != wanted and time.monotonic() < deadline:
            time.sleep(0.05)
        assert found == wanted

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE / 1000
        while not condition():
            assert time.monotonic() < deadline
            self.page.wait_for_timeout(50)

    def command(self, name, **arguments):
        self.page.evaluate(
            "([name, args]) => jupyterapp.commands.execute(name, args).then(() => null)", [name, arguments]
        )

    def set_theme(self, name):
        self.command("apputils:change-theme", theme=f"JupyterLab {name}")
        self.page.locator(f'body[data-jp-theme-name="JupyterLab {name}"]').wait_for(state="attached")
        self.page.locator("#jupyterlab-splash").wait_for(state="detached")

    @property
    def screen(self):
        return self.page.locator(".wb-screen").first

    @property
    def header(self):
        return self.screen.locator(".wb-header")

    @property
    def panel(self):
        return self.screen.locator(".wb-holder .wb-panel")

    @property
    def message(self):
        return self.panel.locator(".wb-message")

    @property
    def code_line(self):
        return self.screen.locator(".wb-footer code")

    def row(self, name):
        return self.page.locator(f'[role="treeitem"][data-name={json.dumps(name)}]').first

    def pick(self, name, **options):
        self.row(name).locator(".wb-name").click(**options)

    def open_tab(self, title):
        """Open a tool, through its group."""
        strip = self.screen.locator(".wb-tab-strip")
        shortcut = strip.locator(f"[data-tool={json.dumps(title)}]")
        group = strip.get_by_title(re.compile(f"(^|, ){re.escape(title)}(, |$)"))
        group.wait_for()
        (shortcut if shortcut.count() else group).click()
        if (tab := strip.locator(".wb-tool-row").get_by_role("tab", name=title, exact=True)).count():
            tab.click()
        self.wait_for_tool(title)

    def wait_for_tool(self, title):
        self.screen.locator(f".wb-holder .wb-tool-{title.replace(' ', '-')} .wb-panel").wait_for()
        drawn = self.panel.filter(has_not_text="Reading the model…")
        drawn.or_(self.panel.filter(has=self.page.locator('[data-tone="error"]'))).wait_for()
        assert drawn.count(), self.message.inner_text()

    def field(self, label):
        return self.panel.get_by_label(label, exact=True)

    def fill(self, label, text):
        self.field(label).fill(text)
        self.field(label).press("Enter")

    def drag(self, label, share):
        """Drag a slider from its middle to a share of its length."""
        self.field(label).hover()
        box = self.field(label).bounding_box()
        self.page.mouse.down()
        self.page.mouse.move(box["x"] + share * box["width"], box["y"] + box["height"] / 2, steps=5)
        self.page.mouse.up()

    def tab_to(self, text, key="Tab", role=None):
        """Press Tab until the control with this text has the focus."""
        for _ in range(40):
            self.page.keyboard.press(key)
            found = self.page.evaluate("(at => [at.ariaLabel ?? at.textContent, at.role])(document.activeElement)")
            if found[0] == text and role in (None, found[1]):
                return
        raise AssertionError(f"The keyboard does not reach {text!r}.")

    def click(self, label, within=None):
        """Click a button of the open panel, and wait until Python has answered."""
        (within or self.panel).get_by_role("button", name=label, exact=True).click()
        expect(self.page.locator('.wb[aria-busy="true"]')).to_have_count(0, timeout=PATIENCE)


@contextlib.contextmanager
def temporary_lab(**options):
    """A `Lab` with a server, a browser and a folder of its own."""
    with tempfile.TemporaryDirectory() as home, chromium() as browser, contextlib.closing(Server(home)) as server:
        yield Lab(server, browser, **options)
