"""Reads a route without serving it, for the commands that take a path."""

from typing import NamedTuple

from freshrank.checkpoints.reading.repository import find_models, find_unversioned
from freshrank.checkpoints.storage.location import open_store
from freshrank.config.model import CONFIG_NAMES, MAX_CONFIG_BYTES
from freshrank.config.route import RouteSettings, describes_route, parse_route


class OpenedRoute(NamedTuple):
    name: str
    repository: str
    settings: RouteSettings
    models: list[str]  # all that the repository has


def open_route(path: str, name: str | None) -> OpenedRoute | None:
    """`path` is a route's folder, or a repository in which `name` is one. None if it is anything else."""
    store = open_store(path)
    if store.local_path and not store.local_path.is_dir():
        return None
    view = store.view()
    if not (models := find_models(store, view)) and name in (None, store.name) and any(map(view.stat, CONFIG_NAMES)):
        name, store = store.name, open_store(str(store).rpartition("/")[0] or "/")
        models = find_models(store, view := store.view())
    if name is None or not (file := find_unversioned(view, models, CONFIG_NAMES).get(name)):
        return None
    if not describes_route(data := store.child(name).read(file, MAX_CONFIG_BYTES + 1)):
        return None
    return OpenedRoute(name, str(store), parse_route(data, name, f"{store}/{name}/{file}"), list(models))
