"""The HTTP port's /docs, in headless Chromium."""

import pytest

from freshrank.runtime.launch import launch
from tests.admin.pages import PHONE
from tests.support import models

pytestmark = pytest.mark.full
expect = pytest.importorskip("playwright.sync_api", reason="needs the test-full extra").expect


def test_examples_come_with_the_token_and_work(visit, tmp_path):
    export, token = models.save(models.ranker(), tmp_path / "my ranker.onnx"), "predict-41c7"
    with launch(export, "--gateways=0", "--drain-delay-s=0", env={"FRESHRANK_TOKEN": token}) as server:
        page = visit(server.http, "docs")
        page.set_viewport_size(PHONE)
        expect(page.locator("meta[name=viewport]")).to_have_count(1)
        page.locator(".btn.authorize").click()
        example = page.locator(".opblock", has_text="/v2/models/my%20ranker/infer")
        expect(example).to_have_count(0)
        page.locator(".modal-ux input").fill(token)
        page.locator(".modal-ux .authorize").click()
        page.locator(".modal-ux .btn-done").click()
        example.locator(".opblock-summary-control").click()
        with page.expect_response("**/infer") as reply:
            example.locator(".execute").click()
        assert reply.value.status == 200
        assert [output["name"] for output in reply.value.json()["outputs"]] == ["score", "logit"]

        page.locator(".auth-wrapper .btn.authorize").first.click()
        page.get_by_role("button", name="Remove authorization").click()
        expect(example).to_have_count(0)
