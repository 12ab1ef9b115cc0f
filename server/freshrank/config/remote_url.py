"""The address of a remote store, which may hold a password."""

import re
from importlib.util import find_spec
from urllib.parse import parse_qsl, urlsplit

from session_group.errors import SettingsError

_FORM = "write redis://HOST:PORT or, for TLS, rediss://HOST:PORT; percent-encode a password's punctuation"
_TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_check_hostname")


def checked_url(text: str) -> str:
    """Raises a ValueError that does not repeat the text."""
    try:
        parts = urlsplit(text := text.strip())
        is_sound = parts.scheme in ("redis", "rediss") and parts.hostname and parts.port != 0 and not parts.fragment
    except ValueError:
        is_sound = False
    if not is_sound or not re.fullmatch(r"/?[0-9]{0,4}/?", parts.path):
        raise ValueError(_FORM)
    if any(parts.scheme == "redis" or name not in _TLS_OPTIONS for name, _ in parse_qsl(parts.query, True)):
        raise ValueError(f"only rediss:// takes options, and those are {', '.join(_TLS_OPTIONS)}")
    return text


def check_client() -> None:
    if not (find_spec("redis") and find_spec("hiredis")):
        raise SettingsError("the remote tier needs its client: pip install 'freshrank[remote]'")


def shown_url(url: str) -> str:
    """Without its user, password and options."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
