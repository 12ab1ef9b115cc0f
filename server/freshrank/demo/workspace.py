"""The folder that the demo writes in, and what it puts there."""

import contextlib
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import onnx

from freshrank.checkpoints.publishing.publisher import Publisher
from freshrank.checkpoints.storage.scratch import scratch_folder
from freshrank.demo.catalogue import Catalogue
from freshrank.demo.export import to_onnx
from freshrank.demo.ranker import DEFAULT_ROW, Ranker
from freshrank.demo.ratings import Ratings
from session_group.errors import SettingsError
from session_group.tensors import quote

_CONFIG = f"""\
shared_inputs: [user_id]
unknown_ids: default
default_row: {DEFAULT_ROW}
"""


@dataclass
class Workspace:
    root: Path
    scratch: Path  # never kept
    finished: bool = False

    @property
    def models(self) -> Path:
        return self.root / "models"

    @property
    def requests(self) -> Path:
        return self.root / "requests.jsonl"

    def publish(
        self, name: str, ranker: Ranker, warmup: Sequence[Ratings], catalogue: Catalogue | None = None
    ) -> Publisher:
        """Starts a model's folder, and returns its publisher for the caller to close."""
        folder, export = self.models / name, self.scratch / "export.onnx"
        folder.mkdir(parents=True)
        (folder / "config.yaml").write_text(_CONFIG)
        write_requests(folder / "warmup.jsonl", warmup, labelled=False)
        onnx.save(to_onnx(ranker, catalogue), export)
        publisher = Publisher(folder)
        publisher.publish(export, keys={"user_id": ranker.user.rows, "movie_id": ranker.movie.rows})
        return publisher


@contextlib.contextmanager
def open_workspace(folder: Path | None) -> Iterator[Workspace]:
    """`folder` is kept only if the workspace is marked finished. Otherwise it is left as it was found."""
    with scratch_folder() as scratch:
        if folder is None:
            yield Workspace(scratch, scratch)
            return
        workspace = Workspace(folder, scratch)
        made = _claim(workspace)
        try:
            yield workspace
        finally:
            if not workspace.finished:
                shutil.rmtree(workspace.models, ignore_errors=True)
                with contextlib.suppress(OSError):
                    workspace.requests.unlink(missing_ok=True)
                    for path in made:
                        path.rmdir()


def _claim(workspace: Workspace) -> list[Path]:
    """Returns the folders that had to be made, innermost first."""
    root = workspace.root
    try:
        if root.exists() and (not root.is_dir() or any(not one.name.startswith(".") for one in root.iterdir())):
            raise SettingsError(f"--folder {quote(str(root))} is in use; name a new or an empty folder")
        made = [path for path in (root, *root.parents) if not path.exists()]
        workspace.models.mkdir(parents=True)
    except OSError as error:
        raise SettingsError(f"--folder {quote(str(root))} cannot be written: {error.strerror}") from None
    return made


def write_requests(path: Path, requests: Sequence[Ratings], *, labelled: bool) -> None:
    with path.open("wb") as file:
        for request in requests:
            line: dict[str, object] = {"inputs": {name: ids.tolist() for name, ids in request.inputs().items()}}
            if labelled:
                line["label"] = request.liked.astype(int).tolist()
            file.write(msgspec.json.encode(line) + b"\n")
