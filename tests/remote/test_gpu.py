"""Tables in a real Valkey, for a model on the stand-in for a GPU."""

import numpy as np
import pytest

from freshrank import Publisher
from tests.remote.stores import remote, sync
from tests.support.host_device import Machine, installed
from tests.support.models import assert_close, ranker, ranking_request, reference, weights_of, with_weights


@pytest.mark.parametrize("user_tier", ["gpu", pytest.param("ram", marks=pytest.mark.full)])
def test_remote_rows_are_copied_in_with_the_batch(valkey, folder, export, serve, user_tier):
    model, request = ranker(items=500), ranking_request(candidates=20, length=4, items=500)
    with Publisher(folder) as publisher, installed(Machine()) as machine:
        publisher.publish(export(model))
        sync(folder, valkey)
        served = serve(folder, *remote(valkey, f"table_tiers.user={user_tier}", "max_batch_rows=16", "backend=cuda"))
        assert {table.name: table.tier for table in served.status().tables} == {"user": user_tier, "item": "remote"}
        replays, table, ids = machine.replays, weights_of(model)["item"], np.unique(request["item_id"][::2])
        assert_close(dict(served.ask(request)), reference(model, request))
        table[ids] += 1
        served.reach(publisher.update({"item": (ids, table[ids])}))
        assert_close(dict(served.ask(request)), reference(with_weights(model, item=table), request))
        assert machine.replays == replays + 4
