"""A model's part of the status page, in headless Chromium."""

import re
import shutil
import signal
from contextlib import suppress
from urllib.parse import urljoin

import numpy as np
import pytest
from typer.testing import CliRunner

from freshrank import Publisher
from freshrank.cli import app
from freshrank.runtime.launch import launch
from freshrank_client import Client, ClientError
from tests.admin.pages import PHONE, clipped, figure, repeating
from tests.support import models

pytestmark = pytest.mark.full
expect = pytest.importorskip("playwright.sync_api", reason="needs the test-full extra").expect

MARKUP, TOKEN = "<img src=x> & <b>50%", "admin-9d02"
FLAGS = "--gateways=0", "--drain-delay-s=0", "--device=cpu", "--unload-after-s=0"


def publish(folder, export, updates=0):
    with Publisher(folder) as publisher:
        publisher.publish(export)
        for _ in range(updates):
            publisher.update(rows={"item": (np.array([1]), np.ones((1, 8), np.float32))})


def printed(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    return models.save(models.ranker(items=4500), tmp_path_factory.mktemp("export") / "ctr.onnx")


@pytest.fixture(scope="module")
def repository(tmp_path_factory, export):
    root = tmp_path_factory.mktemp("models")
    publish(root / "ctr", export)
    publish(root / "daily", export, updates=2)
    (root / MARKUP / "1").mkdir(parents=True)
    (root / MARKUP / "1" / "model.onnx").write_bytes(b"not a model")
    return root


@pytest.fixture(scope="module")
def server(browser, repository):
    shared, env = ["shared_inputs=user_id,history"], {"FRESHRANK_ADMIN_TOKEN": TOKEN}
    with launch(repository, *FLAGS, overrides=shared, env=env) as server:
        yield server


@pytest.fixture
def page(visit, server):
    page = visit(server.admin, "#ctr")
    expect(page.locator("#connection")).to_have_text("live")
    return page


def run(page, **fields):
    page.fill("#token", TOKEN)
    for name, text in fields.items():
        page.fill(f"[name={name}]", text)
    count = page.locator("#results tbody tr").count()
    page.click("#run")
    expect(page.locator("#results tbody tr")).to_have_count(count + 1)


def test_the_signature_and_the_sizes_are_those_of_inspect(page, server, repository):
    assert page.locator("#signature tbody tr").all_inner_texts()[1].split() == [
        *("history", "input", "INT64", "[-1,", "-1]", "shared")
    ]
    expect(page.locator("#signature .prose")).to_have_text(["user_id", "history", "item_id", "price", "score", "logit"])
    sizes = re.findall(r"^  (?:item|user) +\[.*\] +(\S+ \S+)", printed("inspect", repository / "ctr"), re.MULTILINE)
    assert set(page.locator("#tables [data-heading=Size]").all_inner_texts()) == set(sizes) == {"144.0 kB", "1.6 kB"}
    reserved = server.status()[1].table_bytes
    expect(page.locator("#memory")).to_contain_text(f"{reserved / 1e6:.1f} MB of RAM is reserved: 145.6 kB for the tab")
    expect(page.locator("#sessions tbody tr")).to_have_count(len(server.status()[1].sessions))


def test_versions_agree_with_history_through_a_start_new_settings_and_refusals(page, repository):
    page.set_viewport_size(PHONE)
    page.click("nav [data-key=daily]")
    folder, states = repository / "daily", page.locator("#versions .badge")
    expect(states).to_have_text(["serving", "retained"])
    times = re.findall(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d", printed("history", folder))
    expect(page.locator("#versions [data-heading='Published, UTC']")).to_have_text(times[:0:-1])

    (folder / "config.yaml").write_text("max_batch_rows: 512")
    expect(page.locator("#versions tbody tr").first).to_contain_text("settings changed at")
    expect(states).to_have_text(["serving", "retained"])
    expect(figure(page, "Commit to serving")).to_have_text("\N{EN DASH}")
    expect(page.locator("#freshness circle")).to_have_count(0)

    with Publisher(folder) as publisher:
        publisher.update(rows={"item": (np.array([2]), np.ones((1, 8), np.float32))})
    expect(states).to_have_text(["serving", "retained", "replaced"])
    expect(page.locator("#freshness circle")).to_have_count(1)

    (folder / "5.safetensors").write_bytes(b"damaged" * 10)
    expect(page.locator("nav [data-key=daily]")).to_contain_text("version 5 refused")
    first = page.locator("#problem").inner_text()
    (folder / "5.safetensors").write_bytes((folder / "4.safetensors").read_bytes()[:-1])
    expect(page.locator("#problem")).not_to_have_text(first)
    expect(figure(page, "Refused versions")).to_have_text("1")
    expect(states).to_have_text(["refused", "serving", "retained", "replaced"])
    assert clipped(page) == []


def test_failing_requests_show_at_the_top_with_their_cause(page, server):
    def fail():
        with suppress(ClientError):
            client.predict("ctr", models.ranking_request() | {"user_id": np.array([999])})

    with Client(server.grpc) as client:
        with repeating(fail):
            expect(figure(page, "Error rate")).to_have_text("100%")
            expect(figure(page, "Requests a second")).to_have_text(re.compile("[1-9]"))
            expect(page.locator("#problem")).to_contain_text("by cause: unknown id")
            expect(page.locator("nav [data-key=ctr]")).to_contain_text("errors")
        with repeating(lambda: client.predict("ctr", models.ranking_request())):
            expect(figure(page, "Error rate")).to_have_text("0%")
            expect(page.locator("#problem")).to_be_hidden()
            expect(page.locator("#latency .line")).to_have_count(2)


def test_a_name_stays_text(page):
    page.locator("nav a", has_text=MARKUP).click()
    expect(page.locator("nav [aria-current=true] b")).to_have_text(MARKUP)
    expect(page.locator("#problem")).to_contain_text("version 1")
    expect(page.locator("#run")).to_be_disabled()
    expect(page.locator("main img")).to_have_count(0)


def test_an_unknown_or_unloaded_model_is_said_to_be_so(visit, server, repository):
    page = visit(server.admin, "#100%")
    expect(page.locator("#missing")).to_contain_text('no model "100%"')
    expect(page.locator("#model")).to_be_hidden()

    (repository / "brief" / "1").mkdir(parents=True)
    (repository / "brief" / "1" / "model.onnx").write_bytes(b"not a model")
    page.click("nav [data-key=brief]")
    expect(page.locator("#model")).to_be_visible()
    page.focus("nav [data-key=daily]")
    shutil.rmtree(repository / "brief")
    expect(page.locator("#missing")).to_contain_text('no model "brief"')
    expect(page.locator("#model")).to_be_hidden()
    expect(page.locator("nav [data-key=daily]")).to_be_focused()


def test_a_wrong_field_is_named_by_its_label_until_it_is_changed(page):
    page.click("#run")
    expect(page.locator("#refused")).to_contain_text("needs a token")
    page.fill("#token", TOKEN)
    for name, text, message in [
        ("duration_s", "0", 'Duration is "0"; it must be a number from 0.1 to 600'),
        ("duration_s", "601", 'Duration is "601"; it must be a number from 0.1 to 600'),
        ("qps", "qps", 'Requests a second is "qps"; it must be a number from 0.1 to 200,000'),
        ("latency_ms", "-1", 'Latency bound is "-1"; it must be a number from 0.001 to 60,000'),
        ("candidates", "0", 'Candidates is "0"; it must be a count from 1 to 8,192'),
    ]:
        field = page.locator(f"[name={name}]")
        field.fill(text)
        page.click("#run")
        expect(page.locator("#refused")).to_contain_text(message)
        expect(field).to_be_focused()
        expect(field).to_have_attribute("aria-invalid", "true")
        field.fill("")
        expect(page.locator("#refused")).to_be_hidden()


def test_a_run_is_started_and_cancelled_by_keyboard_alone(page):
    def tab_to(selector, key="Tab"):
        for _ in range(30):
            page.keyboard.press(key)
            if page.locator(f"{selector}:focus").count():
                return
        pytest.fail(f"the keyboard does not reach {selector}")

    tab_to("nav [data-key=daily]")
    page.keyboard.press("Enter")
    expect(page.locator("nav [aria-current=true]")).to_be_focused()
    for selector, text in {"[name=qps]": "20", "[name=duration_s]": "600", "#token": TOKEN}.items():
        tab_to(selector)
        page.keyboard.type(text)
    tab_to("#run")
    page.keyboard.press("Enter")
    expect(page.locator("#doing")).to_have_text(re.compile(r"measuring at 20 a second, 5\d\d s left"))
    expect(page.locator("#run")).to_be_focused()

    page.evaluate("location.hash = 'ctr'")
    expect(page.locator("#busy")).to_contain_text('"daily" is running')
    expect(page.locator("#outcome")).to_be_hidden()
    page.go_back()
    tab_to("#cancel")
    page.keyboard.press("Space")
    expect(page.locator("#verdict")).to_have_text("cancelled")
    expect(page.locator("#run")).to_be_focused()


def test_each_model_lists_its_own_results_on_a_phone(page):
    page.set_viewport_size(PHONE)
    page.select_option("[name=scenario]", "single-stream")
    run(page, duration_s="1.5")
    expect(page.locator("#verdict")).to_have_text("valid")
    expect(page.locator("#run-latency .line")).to_have_count(2)
    expect(page.locator("#notes")).to_contain_text("Result not verified by MLCommons Association")
    expect(page.locator("#search")).to_be_hidden()

    page.select_option("[name=scenario]", "server")
    run(page, qps="500", duration_s=".5", latency_ms="0.001")
    expect(page.locator("#verdict")).to_have_text("invalid")
    expect(page.locator("#doing")).to_contain_text("the server itself took")
    expect(page.locator("#notes")).not_to_contain_text("load generator")
    expect(page.locator("#results [data-heading=Bound]")).to_have_text(["0.001 ms", "\N{EN DASH}"])
    expect(page.locator("#results [data-heading=Version]")).to_have_text(["1", "1"])
    assert clipped(page) == []

    page.locator("#results button").last.click()
    expect(page.locator("#verdict")).to_have_text("valid")
    page.locator("nav a", has_text=MARKUP).click()
    expect(page.locator("#results")).to_contain_text("no benchmark")
    expect(page.locator("#outcome")).to_be_hidden()


def test_a_search_is_drawn_with_its_trials(page):
    run(page, duration_s="0.5", latency_ms="200")
    expect(page.locator("#search")).to_be_visible(timeout=240_000)
    newest = page.request.get(urljoin(page.url, "benchmarks")).json()[0]["id"]
    trials = page.request.get(urljoin(page.url, f"benchmarks/{newest}")).json()["result"]["search"]
    expect(page.locator("#trials circle.good")).to_have_count(sum(trial["valid"] for trial in trials))
    expect(page.locator("#trials circle")).to_have_count(len(trials))


def test_a_paused_or_stopped_server_is_plainly_stale_and_leaves_a_gap(visit, export):
    def expect_stale():
        expect(page.locator("#connection")).to_have_text("no answer", timeout=10_000)  # before a request's time is up
        expect(page.locator("#notices")).to_contain_text("has not answered since")
        expect(page.locator("nav .badge")).to_have_text("unknown")
        expect(page.locator("#run")).to_be_disabled()

    with launch(export, *FLAGS) as server:
        page = visit(server.admin, "")
        line = page.locator("#throughput .line")
        expect(line).to_have_attribute("d", re.compile("L"))
        assert page.url.endswith("#ctr")
        server.process.send_signal(signal.SIGSTOP)
        try:
            expect_stale()
            pieces = line.get_attribute("d").count("M")
        finally:
            server.process.send_signal(signal.SIGCONT)
        expect(page.locator("#run")).to_be_enabled()
        expect(line).to_have_attribute("d", re.compile(f"(M[^M]*){{{pieces + 1}}}"))
    expect_stale()
