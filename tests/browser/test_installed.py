"""The built wheel, away from the checkout, in each front end."""

import ast
import importlib.metadata
import re
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.browser import driver

CELL = """import torch, workbench
assert "site" in workbench.__file__.split("/"), workbench.__file__
workbench.Workbench(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 2)))"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=driver.ROOT, check=True
    )
    install = ["install", "--quiet", "--no-deps", "--no-index", "--no-compile", "--target", folder / "site"]
    subprocess.run([sys.executable, "-m", "pip", *install, *folder.glob("*.whl")], check=True)
    return folder / "site"


def test_the_wheel_declares_all_that_it_imports(site):
    def normal(name):
        return re.match(r"[\w.-]+", name)[0].lower().replace("_", "-")

    (wheel,) = importlib.metadata.distributions(path=[str(site)])
    core = {normal(each) for each in wheel.requires if "extra" not in each}
    onnx = {normal(each) for each in wheel.requires if re.search("extra == .onnx.", each)}
    sources = importlib.metadata.packages_distributions()
    for path in (site / "workbench").rglob("*.py"):
        needs_onnx = path.match("export/onnx_*")  # these are imported only for an export to ONNX
        declared = core | onnx if needs_onnx else core
        for node in ast.parse(path.read_text(encoding="utf-8")).body:
            assert needs_onnx or not re.match(r"from workbench.saving.export\b.*\bonnx_", ast.unparse(node)), path
            names = [node.module] if isinstance(node, ast.ImportFrom) else []
            names += [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            for library in {name.partition(".")[0] for name in names} - {"workbench", *sys.stdlib_module_names}:
                assert declared & set(map(normal, sources[library])), f"{path} imports {library}"


def freeze_by_clicks(page):
    screen = page.locator(".wb-screen")
    screen.locator('[data-name="1"] .wb-name').click()
    screen.get_by_role("tab", name="Edit").get_by_text("Freeze").click()
    expect(screen).to_contain_text("1: 2 tensors")
    screen.get_by_role("button", name="Freeze", exact=True).click()
    expect(screen.locator(".wb-footer code")).to_have_text('wb.freeze("1")')


@pytest.fixture
def serve(site, tmp_path):
    servers = []

    def start(*command):
        servers.append(driver.Server(tmp_path, [sys.executable, *command], {"PYTHONPATH": str(site)}))
        return servers[-1]

    yield start
    for server in servers:
        server.close()


def test_workbench_lab_opens_the_tutorials_and_the_widget_works(browser, site, serve, tmp_path):
    server = serve(site / "bin/workbench", "lab", tmp_path, "--LabApp.expose_app_in_browser=True")
    listed = {entry["name"] for entry in server.request("/api/contents")["content"]}
    assert listed == {path.name for path in (driver.ROOT / "notebooks").glob("*.ipynb")}
    lab = driver.Lab(server, browser)
    lab.show(CELL)
    freeze_by_clicks(lab.page)
    lab.page.close()


def test_notebook_7(browser, serve):
    server = serve(
        "-m", "notebook", "--allow-root", "--ip=127.0.0.1", "--JupyterNotebookApp.expose_app_in_browser=True"
    )
    lab = driver.Lab(server, browser, route="notebooks")
    lab.show(CELL)
    freeze_by_clicks(lab.page)
    lab.page.close()


def test_voila(browser, serve):
    server = serve("-m", "voila", "--Voila.ip=127.0.0.1")
    with browser.new_page() as page:
        page.set_default_timeout(driver.PATIENCE)
        page.goto(f"{server.url}/voila/render/{server.write_notebook(CELL)}")
        freeze_by_clicks(page)
