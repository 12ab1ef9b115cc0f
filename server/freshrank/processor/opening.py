"""Opens and plans a model's newest version without serving it."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from freshrank.checkpoints.reading.features import read_schemas
from freshrank.checkpoints.reading.repository import Base, Listing, ModelFolder, find_models
from freshrank.checkpoints.storage.location import open_store
from freshrank.checkpoints.storage.store import Store
from freshrank.processor.following.follower_file import lone_base
from freshrank.processor.loading.builder import Builder, Setup
from session_group.delta import nearest
from session_group.errors import ModelError, SettingsError
from session_group.graph.export import read_export
from session_group.plan import Plan
from session_group.tensors import quote


class Opened(NamedTuple):
    name: str
    path: str
    store: Store | None  # None for a lone export
    base: Base
    setup: Setup
    plan: Plan


@contextmanager
def open_newest(path: str, model: str | None, builder: Builder, scratch: Path) -> Iterator[Opened]:
    """An export, a model's folder, or one model of a repository. Its files are valid inside the block only."""
    store = open_store(path)
    if (local := store.local_path) and local.is_file():
        setup, base = builder.read_setup(None, None), lone_base(local)
        yield Opened(local.stem, str(local), None, base, setup, builder.plan(base, setup))
        return
    name, store = _choose(find_models(store), model, path)
    folder = ModelFolder(store)
    with ExitStack() as stack:
        listing, base = folder.read(partial(_open_sound, folder, scratch / "original", stack))
        setup = replace(builder.read_setup(store, listing), schemas=tuple(read_schemas(store)))
        yield Opened(name, str(store), store, base, setup, builder.plan(base, setup))


def _open_sound(folder: ModelFolder, target: Path, stack: ExitStack, listing: Listing) -> tuple[Listing, Base]:
    """What a compaction could delete meanwhile is linked or written into `target`."""
    if (version := folder.newest_sound(listing, listing.highest_chosen)) is None:
        raise ModelError(f"no version in {folder.store} can be read; `freshrank history` says why")
    if version in listing.dropped:
        return listing, stack.enter_context(folder.open_base(listing, version))
    shutil.rmtree(target, ignore_errors=True)
    if not folder.chain(listing, version).deltas:
        with suppress(OSError), folder.open_base(listing, version) as base:  # links cannot cross file systems
            shutil.copytree(base.path.parent, target, copy_function=os.link)
            return listing, replace(base, export=read_export(target / base.path.name))
        shutil.rmtree(target, ignore_errors=True)
    return listing, folder.materialise(listing, version, target)


def _choose(models: dict[str, Store], name: str | None, path: str) -> tuple[str, Store]:
    if not models:
        raise SettingsError(f"there is no model in {quote(path)}; name an .onnx file, or a folder with versions")
    if name is None and len(models) == 1:
        return next(iter(models.items()))
    if name is None or name not in models:
        raise SettingsError(f"choose a model of {quote(path)} with --model; {nearest(name or '', models)}")
    return name, models[name]
