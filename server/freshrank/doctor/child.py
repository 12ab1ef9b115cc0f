"""One check, in a process of its own. Each finding is written as it is made, so a crash loses none before it."""

import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from freshrank.doctor.finding import Finding
from session_group.errors import FreshrankError
from session_group.options import BackendName

if TYPE_CHECKING:
    from freshrank.doctor.trials import MakeBackend

FINDINGS = "findings.jsonl"  # in the check's folder


class Check(msgspec.Struct, frozen=True):
    name: str
    backend: BackendName = "cpu"
    gpu: int = 0


def main(make_backend: "MakeBackend | None" = None) -> None:
    signal.alarm(int(sys.argv[3]))  # ends a hung check if the doctor is no longer there to do it
    check, folder = msgspec.json.decode(sys.argv[1], type=Check), Path(sys.argv[2])
    with (folder / FINDINGS).open("wb", buffering=0) as file:
        for finding in _findings(check, folder, make_backend):
            file.write(msgspec.json.encode(finding) + b"\n")


def _findings(check: Check, folder: Path, make_backend: "MakeBackend | None") -> Iterator[Finding]:
    """A check imports only what it needs, so one broken library does not hide the others."""
    if check.name == "driver":
        from freshrank.doctor.driver import check_driver

        yield from check_driver()
    elif check.name == "software":
        from freshrank.doctor.software import check_software

        yield from check_software()
    else:
        from freshrank.doctor.trials import run_trial
        from session_group.backends.select import open_backend

        try:
            yield run_trial(check.name, check.backend, check.gpu, folder, make_backend or open_backend)
        except FreshrankError as error:
            yield Finding(check.name, "problem", str(error))


if __name__ == "__main__":
    main()
