"""A store that has reached its `maxmemory`."""

from contextlib import closing

import pytest

from freshrank.remote.namespace import Namespace
from freshrank.remote.valkey import Valkey
from session_group.errors import RemoteError
from tests.processor.serving import roll_back
from tests.remote.stores import namespaces, sync
from tests.support.models import echo


def test_a_fill_that_ran_out_of_memory_is_removed_after_a_rollback(valkey, folder, publisher, export):
    sync(folder, valkey)
    before = namespaces(valkey.client)
    publisher.publish(export(echo(17)), full=True)
    write = Namespace.write

    def write_until_full(*arguments):
        write(*arguments)
        valkey.client.config_set("maxmemory", 1)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(RemoteError, match="maxmemory"):
        patch.setattr(Namespace, "write", write_until_full)
        sync(folder, valkey)
    assert len(namespaces(valkey.client)) == 2
    roll_back(folder, 1)
    assert sync(folder, valkey, lag=32) == 1
    assert namespaces(valkey.client) == before


def test_leases_are_still_renewed(valkey):
    valkey.client.config_set("maxmemory", 1)
    with closing(Valkey(valkey.url, 10)) as store:
        namespace = Namespace(store, "0" * 12, ("0000",))
        namespace.lease("replica", {3: "", 4: ""})
        assert namespace.leased() == {(3, ""), (4, "")}
