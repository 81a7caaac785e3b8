import asyncio
import functools
import http.server
import signal

import pytest
import torch

import workbench
from tests.accelerator import IS_STAND_IN
from tests.launching import serving
from workbench.analysis.measure import latency
from workbench.surgery.pruning.methods import METHODS


class Handler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        super().do_GET()

    def copyfile(self, source, output):
        content = source.read()
        output.write(content[: len(content) // 2] if self.server.cuts_off else content)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def _interruptible():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A web server on this machine for the files in `site.folder`, at `site.url`. Downloads go to `site.cache`."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    folder = tmp_path / "site"
    folder.mkdir()
    with serving(functools.partial(Handler, directory=folder)) as server:
        server.folder, server.cache, server.requests, server.cuts_off = folder, tmp_path / "cache", [], False
        yield server


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_event_loop_of_the_browser(request):
    """Playwright leaves its loop marked as running for the whole session, which other tests must not see."""
    loop = asyncio._get_running_loop()
    if request.node.get_closest_marker("browser"):
        yield
        return
    asyncio._set_running_loop(None)
    yield
    asyncio._set_running_loop(loop)


@pytest.fixture(autouse=True)
def _brief_timing(monkeypatch):
    monkeypatch.setattr(latency, "_SECONDS", 0)


@pytest.fixture
def statistics():
    """Registers the method "spy", which notes the layers that it is given, by name."""
    seen = {}

    def spy(layer):
        seen.setdefault(layer.name, []).append((layer.weight, layer.gram, layer.input_norms))
        return layer.weight.abs()

    workbench.register_pruning_method("spy", spy, calibrated=True)
    return seen


@pytest.fixture(autouse=True)
def _own_methods_are_forgotten():
    before = set(METHODS)
    yield
    for name in set(METHODS) - before:
        del METHODS[name]


def pytest_runtest_setup(item):
    needs_gpu = item.get_closest_marker("cuda") or (item.get_closest_marker("accelerator") and not IS_STAND_IN)
    if needs_gpu and not torch.cuda.is_available():
        pytest.skip("no GPU")
