"""What the tests of the remote tier have in common."""

from contextlib import closing

from freshrank.remote.model_sync import ModelSync


def sync(folder, store, lag=0):
    """Returns the model's base."""
    with closing(ModelSync(str(folder), getattr(store, "url", store), lag)) as model:
        return model.run()[0]


def remote(store, *others):
    return "table_tiers=remote", f"remote_store={getattr(store, 'url', store)}", "hot_rows_bytes=1MiB", *others


def value_keys(client):
    """Those of rows and buckets."""
    return sorted(key for key in client.scan_iter(count=10_000) if len(key.partition(b"}")[2]) == 12)


def namespaces(client):
    return {key.partition(b"{")[0] for key in value_keys(client)}
