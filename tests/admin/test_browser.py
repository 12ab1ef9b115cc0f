"""The status page in headless Chromium."""

import re
import shutil
from urllib.parse import urljoin

import numpy as np
import pytest

from freshrank import Publisher
from freshrank.runtime.launch import launch
from freshrank_client import Client
from tests.support import models

pytestmark = pytest.mark.full
playwright = pytest.importorskip("playwright.sync_api", reason="needs the test-full extra")
expect = playwright.expect

FLAGS = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
MARKUP, TOKEN, PATIENCE_MS = "<img src=x> & <b>50%", "admin-9d02", 120_000


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium on PATH")
    expect.set_options(timeout=PATIENCE_MS)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=[*FLAGS.split(), "--disable-sync"])


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    with Publisher(root / "ctr") as publisher:
        publisher.publish(models.save(models.ranker(), tmp_path_factory.mktemp("export") / "ctr.onnx"))
    (root / MARKUP / "1").mkdir(parents=True)
    (root / MARKUP / "1" / "model.onnx").write_bytes(b"not a model")
    return root


@pytest.fixture(scope="module")
def server(browser, repository):
    with launch(repository, "--gateways=0", "--drain-delay-s=0", env={"FRESHRANK_ADMIN_TOKEN": TOKEN}) as server:
        yield server


@pytest.fixture
def page(browser, server):
    """Fails the test on a script error, a breach of the content policy, or a request to anywhere else."""
    page, problems, home = browser.new_page(), [], f"http://{server.admin}/"
    page.set_default_timeout(PATIENCE_MS)
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on("console", lambda said: said.text.startswith("Failed to load resource") or problems.append(said.text))
    page.on("request", lambda request: request.url.startswith(home) or problems.append(request.url))
    page.goto(f"{home}#ctr")
    expect(page.locator("#connection")).to_have_text("live")
    yield page
    page.close()
    assert problems == []


def test_it_follows_versions_refusals_and_traffic(page, server, repository):
    expect(page.locator("#tables tbody tr")).to_have_text(
        [re.compile("item(ram|gpu)80"), re.compile("user(ram|gpu)50")]
    )
    expect(page.locator("#sessions tbody tr")).to_have_count(len(server.status()[1].sessions))
    with Publisher(repository / "ctr") as publisher:
        publisher.update(rows={"item": (np.array([1]), np.ones((1, 8), np.float32))})
    expect(page.locator("#versions .badge")).to_have_text(["serving", "retained"])
    expect(page.locator("#freshness circle")).to_have_count(1)
    (repository / "ctr" / "3.safetensors").write_bytes(b"damaged" * 10)
    expect(page.locator("#versions tbody tr").first).to_contain_text("3refused")

    expect(page.locator("#latency .line")).to_have_count(0)
    with Client(server.grpc) as client:
        for seed in range(20):
            client.predict("ctr", models.ranking_request(seed))
    expect(page.locator("#latency .line")).to_have_count(2)


def test_a_name_stays_text(page):
    page.locator("nav a", has_text=MARKUP).click()
    expect(page.locator("nav [aria-current=true] b")).to_have_text(MARKUP)
    expect(page.locator("#problem")).to_contain_text("version 1")
    expect(page.locator("#run")).to_be_disabled()
    expect(page.locator("main img")).to_have_count(0)


def test_the_form_needs_the_token_and_draws_a_run_on_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 740})
    page.fill("[name=qps]", "50")
    page.click("#run")
    expect(page.locator("#refused")).to_contain_text("needs a token")
    page.fill("#token", TOKEN)
    page.fill("[name=duration_s]", "600")
    page.click("#run")
    page.click("#cancel")
    expect(page.locator("#verdict")).to_have_text("cancelled")

    page.select_option("[name=scenario]", "single-stream")
    page.fill("[name=duration_s]", "2")
    page.click("#run")
    expect(page.locator("#verdict")).to_have_text("valid")
    expect(page.locator("#run-latency .line")).to_have_count(2)
    expect(page.locator("#notes")).to_contain_text("Result not verified by MLCommons Association")
    expect(page.locator("#search")).to_be_hidden()
    assert page.locator("html").evaluate("root => root.scrollWidth") == 360


def test_a_search_is_drawn_with_its_trials(page):
    for field, text in {"#token": TOKEN, "[name=duration_s]": "0.5", "[name=latency_ms]": "200"}.items():
        page.fill(field, text)
    page.click("#run")
    expect(page.locator("#search")).to_be_visible(timeout=2 * PATIENCE_MS)
    newest = page.request.get(urljoin(page.url, "benchmarks")).json()[0]["id"]
    trials = page.request.get(urljoin(page.url, f"benchmarks/{newest}")).json()["result"]["search"]
    expect(page.locator("#trials circle.good")).to_have_count(sum(trial["valid"] for trial in trials))
    expect(page.locator("#trials circle")).to_have_count(len(trials))


def test_it_says_when_the_server_does_not_answer(page):
    page.context.set_offline(True)
    expect(page.locator("#connection")).to_have_text("no answer")
    page.context.set_offline(False)
    expect(page.locator("#connection")).to_have_text("live")
