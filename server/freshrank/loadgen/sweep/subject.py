"""The model that a sweep measures: its own settings, and whether it is still the one that was measured before."""

from dataclasses import dataclass
from pathlib import Path

from freshrank.checkpoints.reading.repository import ModelFolder, find_models
from freshrank.checkpoints.storage.location import open_store
from freshrank.config.model import CONFIG_NAMES, MAX_CONFIG_BYTES, parse_config
from freshrank.files.text import decode_text
from freshrank.loadgen.report.hardware import describe_hardware
from freshrank.loadgen.spec import Spec
from freshrank.loadgen.target import path_exists
from freshrank.loadgen.workloads import WORKLOADS
from session_group.delta import nearest
from session_group.errors import SettingsError
from session_group.tensors import quote


@dataclass(frozen=True)
class Subject:
    stamp: str  # changes with the export, its settings, the requests or the machine; a delta leaves it alone
    config: str = ""  # the text of its config.yaml
    folder: Path | None = None  # its own, if it has one on this machine


def find_subject(spec: Spec) -> Subject:
    text, hardware = spec.target.strip(), describe_hardware()
    around = hardware.cpu, hardware.cores, hardware.gpus, spec.requests and _stamp(Path(spec.requests).expanduser())
    remote = text.lower().startswith("s3://")
    if not remote and not path_exists(text):
        if text.lower() not in WORKLOADS:
            raise SettingsError(
                f"{quote(text)} is no file, folder or workload; a sweep starts a server for each point, so name a "
                f"model's path or one of {', '.join(WORKLOADS)}"
            )
        return Subject(repr(around), 'shared_inputs: ["user_*"]\n')
    if not remote and (path := Path(text).expanduser()).is_file():
        return Subject(repr((around, _stamp(path))))
    models = find_models(open_store(text))
    name = next(iter(models)) if spec.model is None and len(models) == 1 else spec.model or ""
    if name not in models:
        raise SettingsError(f"choose a model of {quote(text)} with --model; {nearest(name, models)}")
    store, config = models[name], ""
    listing = ModelFolder(store).list()
    if file := next(filter(listing.file_stamp, CONFIG_NAMES), None):
        parse_config(data := store.read(file, MAX_CONFIG_BYTES + 1), f"{store}/{file}")
        config = decode_text(data)
    dropped = [sorted(listing.view.files(folder).items()) for folder in listing.dropped.values()]
    return Subject(repr((around, config, sorted(listing.snapshots), dropped)), config, store.local_path)


def _stamp(path: Path) -> tuple[str, int, int]:
    try:
        return str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns
    except OSError as error:
        raise SettingsError(f"cannot read {quote(str(path))}: {error.strerror}") from None
