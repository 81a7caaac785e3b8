import os

import pytest

from tests.browser import driver


@pytest.fixture(scope="session")
def browser():
    if driver.find_chromium() is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed: browser tests were skipped")
    with driver.chromium() as launched:
        yield launched


@pytest.fixture(scope="session")
def server(browser, tmp_path_factory):
    started = driver.Server(tmp_path_factory.mktemp("lab"))
    yield started
    started.close()


@pytest.fixture(scope="session")
def notebook(server, browser):
    opened = driver.Lab(server, browser)
    opened.run("import torch, workbench\nfrom torch import nn")
    return opened


@pytest.fixture
def lab(notebook):
    """One notebook and kernel for all tests, with `torch`, `nn` and `workbench` imported."""
    notebook.errors.clear()
    yield notebook
    notebook.run("pass", cell=2)
    notebook.run("pass", cell=1)
    assert [error for error in notebook.errors if "blob:" in error] == []  # anywidget loads our code from a blob


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.browser)
    item.add_marker(pytest.mark.xdist_group("browser"))
