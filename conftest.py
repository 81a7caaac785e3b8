"""What the tests and the tutorials' validation share."""

import os
from pathlib import Path

import pytest

# Whether a progress bar appears depends on what is cached. Kernels inherit these.
os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", TQDM_DISABLE="1", PYTHONPATH=str(Path(__file__).parent))


def pytest_configure(config):
    config.addinivalue_line("markers", "xdist_group: runs in one process with the others of its group")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.suffix == ".ipynb":
            # nbval compares text. A download warns on stderr, and tables and plots repeat the text in other forms.
            item.parent.skip_compare += ("stderr", "text/html")
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}.{item.path.stem}"))
