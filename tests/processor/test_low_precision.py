import json

import numpy as np
import pytest

from freshrank import Publisher
from tests.processor.serving import compact
from tests.support.models import assert_close, ranker, ranking_request, reference


@pytest.mark.parametrize("keyed", [False, True], ids=["row numbers", "keys"])
def test_a_replica_that_starts_after_compaction_gives_the_int8_scores_of_one_that_took_the_deltas(
    serve, folder, export, keyed
):
    models = [ranker(seed, width=16, hidden=64) for seed in range(6)]
    requests = [ranking_request(seed, 20) for seed in range(44)]
    with Publisher(folder, keep_versions=None) as publisher:
        publisher.publish(export(models[0]), **({"keys": {"user_id": np.arange(10, 60)}} if keyed else {}))
        lines = (json.dumps({name: array.tolist() for name, array in request.items()}) for request in requests[:24])
        (folder / "warmup.jsonl").write_text("\n".join(lines))
        settings = "precision=int8", "max_score_error=0.004", "unknown_ids=zeros"
        old = serve(folder, *settings)
        for number, model in enumerate(models[1:]):
            keys = {"keys": {"user_id": np.arange(50) + 8 - 2 * number}} if keyed else {}
            old.reach(version := publisher.publish(export(model), **keys))
    assert len(list((folder / "snapshots").iterdir())) == 1
    compact(folder, 1)
    fresh = serve(folder, *settings)
    fresh.reach(version)
    for request in requests[24:]:
        assert_close(old.ask(request), fresh.ask(request), 0)
    error = np.abs(old.ask(requests[-1])["score"] - reference(models[-1], requests[-1])["score"])
    assert 1e-5 < error.mean() < 0.02
