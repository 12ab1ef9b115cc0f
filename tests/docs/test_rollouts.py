"""Runs the commands of docs/rollouts.md, in order, while callers send requests and check every answer."""

import itertools
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from freshrank_client import Client
from tests.api.calls import get
from tests.processor.serving import traffic
from tests.support.calls import until
from tests.support.models import ranker, ranking_request, reference, save

PAGE = (Path(__file__).resolve().parents[2] / "docs" / "rollouts.md").read_text()
STEPS = {
    section.partition("\n")[0]: re.findall(r"```sh\n(.*?)```", section, re.DOTALL)
    for section in PAGE.split("\n### ")[1:]
}
USERS = 50


@pytest.mark.full
def test_a_model_goes_through_shadow_canary_promotion_and_retreat_with_no_request_lost(start, tmp_path):
    models = {"ctr": ranker(1), "ctr_next": ranker(2)}
    requests = [ranking_request(user, candidates=20) | {"user_id": np.array([user])} for user in range(USERS)]
    wanted = {name: [reference(model, one)["score"] for one in requests] for name, model in models.items()}
    for name, model in models.items():
        save(model, tmp_path / f"{name}.onnx")
    blocks = {step: iter(commands) for step, commands in STEPS.items()}

    def run(step, admin=""):
        command = next(blocks[step]).replace("localhost:8002", admin)
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        environment = os.environ | {"PATH": path, "no_proxy": "*"}
        return subprocess.check_output(["bash", "-ec", command], cwd=tmp_path, env=environment, text=True)

    run("Put a route in front")
    with (
        start(tmp_path / "models", "--drain-delay-s=0") as server,
        Client(server.grpc, retries=0, monotonic=True) as client,
    ):
        turns = itertools.count()

        def ask(user=None):
            user = next(turns) % USERS if user is None else user
            answer = client.predict("ranker", requests[user])
            np.testing.assert_allclose(answer["score"], wanted[answer.served_by][user], atol=1e-5)
            return answer.served_by

        def arms():
            return {(arm["model"], arm["role"]): arm for arm in get(server.admin, "/routes").json()[0]["arms"]}

        def users_of_the_new_model(weight):
            until(lambda: (arm := arms().get(("ctr_next", "arm"))) and arm["weight"] == weight and arm["version"])
            return {user for user in range(USERS) if ask(user) == "ctr_next"}

        with traffic(ask, ask, ask) as answers:
            run("Shadow")
            until(lambda: arms().get(("ctr_next", "shadow"), {}).get("answered", 0) >= 20)
            shown = run("Shadow", server.admin)
            assert float(re.search(r"shadow_score_difference_sum\S+ (\S+)", shown)[1]) > 0
            assert set(answers) == {"ctr"}

            run("Canary")
            canaries = users_of_the_new_model(10)
            assert 0 < len(canaries) < USERS / 4
            assert users_of_the_new_model(10) == canaries

            run("Promote")
            assert len(users_of_the_new_model(100)) == USERS

            run("Retreat")
            assert users_of_the_new_model(0) == set()
        assert set(answers) == set(models)
        assert [arm["failed"] for arm in arms().values()] == [{}, {}]
    assert [command for left in blocks.values() for command in left] == []
