import re
import shutil

import pytest

FLAGS = "gpu quic background-networking component-update sync"


@pytest.fixture
def page():
    """Yield a page whose `problems` lists script errors, and requests that leave the machine."""
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        flags = [f"--disable-{flag}" for flag in FLAGS.split()]
        browser = driver.chromium.launch(executable_path=chromium, args=flags)
        page = browser.new_page(viewport={"width": 1400, "height": 900})
        page.problems = []
        page.on("pageerror", lambda error: page.problems.append(error))
        page.on("dialog", lambda dialog: (page.problems.append(dialog), dialog.dismiss()))
        outside = re.compile(r"^https?://(?!127\.0\.0\.1:)")
        page.route(outside, lambda route: (page.problems.append(route.request.url), route.abort()))
        yield page
        browser.close()
