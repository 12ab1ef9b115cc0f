"""Each client runs in a small driver program, so that every test is written once.

A driver reads one JSON command a line and writes one JSON answer a line. It only calls its client; the tests judge.

    op        command                                                         answer
    connect   targets, connections, max_attempts, monotonic, token, ca,       nothing
              cert, key, hosts_file (JSON, read in place of DNS)
    predict   model, inputs, outputs, version, min_version, priority,         version, served_by, outputs
              timeout_s, parameters                                           and request_id
    rank      the same, with user, candidates, top_k, by, column              the same, and positions
    recommend model, user, set, top_k, exclude (as keys), where (JSON), weights outputs, found (as keys)
    together  calls (predict or rank), all in flight at once                  answers
    metadata  model                                                           name, versions, inputs, outputs
    ready     model (else the server)                                         ready
    wait      model, version, timeout_s                                       version

Outputs come with `feature_versions`, and metadata with `optional_inputs`.
A failure answers with `error` (its kind) and `text`. Tensors are as in `text_tensors`.
"""

import contextlib
import json
import subprocess

from tests.clients.text_tensors import from_text, to_text


class Driver:
    def __init__(self, sdk, process):
        self.sdk, self._process = sdk, process

    def connect(self, *targets, **options):
        assert self.call(op="connect", targets=targets, **options) == {}

    def call(self, **command):
        """Tensors go in and come back as arrays."""
        given = {name: value for name, value in command.items() if value is not None}
        line = json.dumps(given, default=lambda value: to_text(value) if hasattr(value, "dtype") else str(value))
        print(line, file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        assert answer, f"the {self.sdk} driver exited"
        return json.loads(answer, object_hook=lambda value: from_text(value) if "data" in value else value)

    def together(self, count, **command):
        return self.call(op="together", calls=[command] * count)["answers"]


@contextlib.contextmanager
def drive(sdk, command):
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8") as process:
        try:
            yield Driver(sdk, process)
        finally:
            process.kill()
