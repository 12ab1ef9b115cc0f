"""Which file and which versions a `config.pbtxt` chooses. Everything that reads a model's folder goes by it."""

from typing import NamedTuple

from freshrank.config.triton.pbtxt import Message, messages, take_file_name, take_numbers, take_text
from session_group.tensors import quote

MAX_VERSIONS = 64
_ONNX = {"platform": "onnxruntime_onnx", "backend": "onnxruntime", "runtime": "libtriton_onnxruntime.so"}


class Choice(NamedTuple):
    export: str = ""  # its name in each hand-dropped version's folder, if one is named
    versions: frozenset[int] = frozenset()  # the only ones that may serve, if any are named

    def allows(self, version: int) -> bool:
        return not self.versions or version in self.versions


def take_choice(config: Message) -> Choice:
    """Raises ValueError, also if the model is not one for ONNX Runtime."""
    for field, usual in _ONNX.items():
        if (value := take_text(config, field)) not in ("", usual):
            raise ValueError(f"its {field} is {quote(value)}, and only ONNX models are served; export it to ONNX")
    lists = [one for policy in messages(config, "version_policy") for one in messages(policy, "specific")]
    versions = frozenset(version for one in lists for version in take_numbers(one, "versions"))
    if lists and not 0 < len(versions) <= MAX_VERSIONS:
        raise ValueError(f"version_policy.specific names {len(versions)} versions; name from 1 to {MAX_VERSIONS}")
    return Choice(take_file_name(config, "default_model_filename"), versions)
