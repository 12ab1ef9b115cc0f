import shutil
from pathlib import Path

import pytest

FLAGS = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
PATIENCE_MS = 40_000


@pytest.fixture(scope="module", autouse=True)
def own_cache(tmp_path_factory):
    """LoadGen's logs go to the user's cache by default."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="needs the test-full extra")
    playwright.expect.set_options(timeout=PATIENCE_MS)
    with playwright.sync_playwright() as driver:
        program = shutil.which("chromium") or shutil.which("chromium-browser") or driver.chromium.executable_path
        if not Path(program).exists():
            pytest.skip("needs Chromium; run `make browser`")
        yield driver.chromium.launch(executable_path=program, args=[*FLAGS.split(), "--disable-sync"])


@pytest.fixture
def visit(browser):
    """Opens a page. The test fails on a script error, a breach of the content policy, or a request to anywhere else."""
    context, problems = browser.new_context(timezone_id="Asia/Tokyo"), []
    context.set_default_timeout(PATIENCE_MS)

    def open_page(address, path):
        page, home = context.new_page(), f"http://{address}/"
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("console", lambda said: said.text.startswith("Failed to load resource") or problems.append(said.text))
        page.on("request", lambda request: request.url.startswith(home) or problems.append(request.url))
        page.goto(home + path)
        return page

    yield open_page
    context.close()
    assert problems == []
