"""Writes the settings and CLI references from the code. `make docs` runs it, and a test fails if they are stale."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

from freshrank.cli import app
from freshrank.config.model import ModelSettings

_NOTICE = "<!-- Written by `make docs`; change the code, not this page. -->"
_SETTINGS_TEXT = """\
They go in the model's `config.yaml`, or after `--set` as `KEY=VALUE`, which wins. `--set unknown_ids.item_id=zeros`
sets one entry of a mapping. Letter case does not matter, one value stands for a list of one, and an unknown key names
the nearest. A changed file takes effect without a restart. The server's own flags are under
[`freshrank serve`](cli.md#freshrank-serve).
"""


def pages() -> dict[str, str]:
    return {"settings.md": "\n".join(_settings()) + "\n", "cli.md": "\n".join(_cli()) + "\n"}


def _settings() -> Iterator[str]:
    yield from (_NOTICE, "", "# Model settings", "")
    yield from (_SETTINGS_TEXT, "| Setting | Default | Meaning |", "|---|---|---|")
    for name, field in ModelSettings.model_fields.items():
        yield f"| `{name}` | {_default(field.default)} | {_cell(field.description)} |"


def _cli() -> Iterator[str]:
    yield from (_NOTICE, "", "# Command line", "", "`freshrank --version` prints Freshrank's version.")
    group: Any = typer.main.get_command(app)
    for name, command in group.commands.items():
        shown = [one for one in command.params if not getattr(one, "hidden", False)]
        arguments = [one for one in shown if one.param_type_name == "argument"]
        usage = " ".join(one.name.upper() if one.required else f"[{one.name.upper()}]" for one in arguments)
        yield from ("", f"## freshrank {name}", "", f"`{f'freshrank {name} {usage}'.rstrip()} [OPTIONS]`", "")
        yield from ("\n".join(line.strip() for line in command.help.splitlines()), "")
        yield from ("| Argument or option | Default | Meaning |", "|---|---|---|")
        for one in shown:
            label = one.name.upper() if one in arguments else " / ".join((*one.opts, *one.secondary_opts))
            default = one.show_default if isinstance(one.show_default, str) else one.default
            yield f"| `{label}` | {'required' if one.required else _default(default)} | {_cell(one.help)} |"


def _default(value: object) -> str:
    if value is None or value is False or value in ((), {}, [], ""):
        return ""
    value = list(value) if isinstance(value, tuple) else value
    return f"`{'true' if value is True else getattr(value, 'value', value)}`"


def _cell(text: str | None) -> str:
    return " ".join((text or "").split()).replace("|", "\\|").replace("\\[", "[")


if __name__ == "__main__":
    for page, text in pages().items():
        Path(__file__).with_name(page).write_text(text)
