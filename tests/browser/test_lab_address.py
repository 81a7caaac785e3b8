import re
import time
import urllib.request

from tests.browser import driver


def test_the_printed_address_opens_the_first_notebook_with_no_login(tmp_path):
    server = driver.Server(tmp_path, environment={"JUPYTER_TOKEN": ""})
    try:
        deadline = time.monotonic() + driver.PATIENCE / 1000
        while not (found := re.search(rf"{re.escape(server.url)}/\S+", server.log.read_text())):
            assert time.monotonic() < deadline
            time.sleep(0.1)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        address = f"{server.url}/lab/tree/1_quick_start.ipynb"
        with opener.open(found[0]) as page, opener.open(address) as without_token:
            assert page.url.startswith(address)
            assert "/login" in without_token.url
    finally:
        server.close()
