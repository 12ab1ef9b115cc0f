"""Routes, and what a model keeps beside its weights, on the status page in headless Chromium."""

import re

import numpy as np
import pytest
from rich.filesize import decimal

from freshrank import FeaturePublisher, Publisher
from freshrank.runtime.launch import launch
from freshrank_client import Client
from tests.admin.pages import PHONE, clipped, figure
from tests.support import models
from tests.support.calls import until

pytestmark = pytest.mark.full
expect = pytest.importorskip("playwright.sync_api", reason="needs the test-full extra").expect

ROUTE = "split: {ctr: 75, ctr_next: 25}\nsplit_by: user_id\nshadow: {ctr_trial: 100}\n"
SEEDS = {"ctr": 0, "ctr_next": 1, "ctr_trial": 2}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root, exports = tmp_path_factory.mktemp("models"), tmp_path_factory.mktemp("exports")
    for name, seed in SEEDS.items():
        with Publisher(root / name) as publisher:
            publisher.publish(models.save(models.ranker(seed), exports / f"{name}.onnx"))
    (root / "home").mkdir()
    (root / "home" / "config.yaml").write_text(ROUTE)
    return root


@pytest.fixture(scope="module")
def server(browser, repository):
    with launch(repository, "--gateways=0", "--drain-delay-s=0", "--device=cpu") as server:
        yield server


def row(page, name):
    return page.locator("#arms tbody tr", has=page.get_by_text(name, exact=True)).locator("td")


def numbers(page, name):
    return [float(text.rstrip("%")) for text in row(page, name).all_inner_texts() if text]


def test_arms_and_shadows_are_side_by_side_with_the_figures_of_their_answers(visit, server, repository):
    page = visit(server.admin, "")
    expect(page.locator("#arms thead th")).to_have_text(["ctr arm", "ctr_next arm", "ctr_trial shadow"])
    expect(row(page, "Share, as set")).to_have_text(["75%", "25%", "100%"])
    scores, differences, overlaps = {name: [] for name in SEEDS}, [], []
    with Client(server.grpc) as client:
        for seed in range(40):
            request = models.ranking_request(seed, candidates=30) | {"item_id": np.arange(seed, seed + 30)}
            answer = client.predict("home", request)
            served, trial = answer["score"], models.reference(models.ranker(SEEDS["ctr_trial"]), request)["score"]
            scores[answer.served_by].append(served)
            scores["ctr_trial"].append(trial)
            differences.append(np.abs(served - trial).mean())
            overlaps.append(10 * len(np.intersect1d(*(one.ravel().argsort()[-10:] for one in (served, trial)))))
            until(
                lambda: (
                    page.request.get(f"http://{server.admin}/routes").json()[0]["arms"][2]["answered"] == len(overlaps)
                )
            )
    counts = [len(answers) for answers in scores.values()]
    expect(row(page, "Answered")).to_have_text(list(map(str, counts)))
    assert numbers(page, "Share, as sent") == [100 * count / 40 for count in counts]
    assert numbers(page, "Mean of score") == pytest.approx([np.mean(one) for one in scores.values()], rel=0.01)
    assert numbers(page, "Score difference, mean") == pytest.approx([np.mean(differences)], rel=0.01)
    assert numbers(page, "Top-ten overlap, mean") == pytest.approx([np.mean(overlaps)], rel=0.01)
    expect(row(page, "Error rate")).to_have_text(["0%"] * 3)
    expect(row(page, "p99 latency")).to_have_text([re.compile(r"\d m?s")] * 3)
    bounds = page.request.get(f"http://{server.admin}/routes").json()[0]["arms"][0]["scores"]["score"]["bounds"]
    for index, values in enumerate(scores.values()):
        bars = page.locator("#route-scores section", has_text="of score").locator(f"rect.tone{index}")
        expect(bars).to_have_count(len(np.unique(np.searchsorted(bounds, values))))
    page.set_viewport_size(PHONE)
    assert clipped(page) == []

    page.select_option("#period", "recent")
    (repository / "broken" / "1").mkdir(parents=True)
    (repository / "broken" / "1" / "model.onnx").write_text("not a model")
    (repository / "home" / "config.yaml").write_text("split: {ctr_next: 1, broken: 1}")
    expect(row(page, "Version")).to_have_text(["not ready", "1"])
    expect(row(page, "Answered")).to_have_text(["0", "0"])
    expect(page.locator("#route-problem")).to_contain_text('The arm "broken" is not ready')
    page.select_option("#period", "all")
    expect(row(page, "Answered")).to_have_text(["0", str(counts[1])])

    (repository / "home" / "config.yaml").write_text("split: {ctr: -1}")
    expect(page.locator("nav [data-key=home]")).to_contain_text("edit refused")
    page.locator("#arms").get_by_role("link", name="ctr_next").press("Enter")
    expect(page.locator("nav [aria-current=true] b")).to_have_text("ctr_next")
    expect(page.locator("#route")).to_be_hidden()


def test_a_model_shows_its_features_item_store_and_prediction_log(visit, tmp_path):
    folder, log = tmp_path / "ctr", tmp_path / "log"
    with Publisher(folder) as publisher:
        publisher.publish(models.save(models.ranker(), tmp_path / "ctr.onnx"))
    features = FeaturePublisher(folder, key="item_id")
    features.update(np.arange(80), {"price": np.ones((80, 1), np.float32)})
    overrides = ["shared_inputs=user_id,history", f"prediction_log={log}", "prediction_log_interval_s=0.2"]
    with launch(folder, "--gateways=0", "--drain-delay-s=0", "--device=cpu", overrides=overrides) as server:
        page = visit(server.admin, "")
        page.set_viewport_size(PHONE)
        request = {"user_id": np.array([1]), "history": np.array([[2]]), "item_id": np.arange(10)}
        with Client(server.grpc) as client:
            for _ in range(4):
                client.predict("ctr", request)
        expect(figure(page, "Rows written", "#log")).to_have_text("4")
        expect(figure(page, "Rows dropped", "#log")).to_have_text("0")
        store = server.status()[0].item_store
        assert store.hits >= 30
        expect(figure(page, "Hit rate, in all", "#items")).to_have_text(
            f"{100 * store.hits / (store.hits + store.misses):.3g}%"
        )
        expect(figure(page, "Size", "#items")).to_have_text(decimal(store.bytes))
        expect(page.locator("#signature tbody tr", has_text="price")).to_contain_text("optional")

        features.update([], removed=[79])
        cells = page.locator("#features").locator("[data-heading=Version], [data-heading=Keys], .prose")
        expect(cells).to_have_text(["item_id", "2", "79", "price"])
        (folder / "features" / "item_id" / "3.safetensors").write_text("damaged")
        expect(page.locator("#problem")).to_contain_text('The features of "item_id": version 3 is refused')

        log.rename(tmp_path / "moved")
        log.write_text("a file where the folder was")
        with Client(server.grpc) as client:
            client.predict("ctr", request)
        expect(figure(page, "Rows dropped", "#log")).to_have_text("1")
        expect(page.locator("#problem")).to_contain_text("The prediction log is dropping rows")
        assert clipped(page) == []
