"""Tokens and TLS files: read and checked once, at start, and handed to the gateways on their standard input."""

import hashlib
import hmac
import os
import re
import ssl
from pathlib import Path

from msgspec import Struct

from freshrank.files.text import decode_text
from session_group.errors import FreshrankError, SettingsError
from session_group.machine import memory_file

MAX_TOKEN_CHARACTERS = 4096
_MAX_FILE_BYTES = 2**20
_TOKEN = re.compile(rf"[!-~]{{1,{MAX_TOKEN_CHARACTERS}}}")
_PEM = re.compile(r"-----BEGIN [A-Z0-9 ]+-----.*?-----END [A-Z0-9 ]+-----", re.DOTALL)


class UnauthenticatedError(FreshrankError):
    """The request lacks the token that the server was given."""

    kind = "unauthenticated"


class ForbiddenError(FreshrankError):
    """An admin action that no token allows."""

    kind = "forbidden"


class Token(Struct, frozen=True):
    secret: bytes

    def __repr__(self) -> str:
        return "Token(hidden)"

    def check(self, authorization: bytes | None) -> None:
        """Raises unless the header is `Bearer` and this token. Digests are compared, so its length stays hidden too."""
        scheme, _, given = (authorization or b"").strip().partition(b" ")
        if scheme.lower() != b"bearer":
            raise UnauthenticatedError('this call needs a token; send the header "authorization: Bearer TOKEN"')
        if not hmac.compare_digest(hashlib.sha256(given.strip()).digest(), hashlib.sha256(self.secret).digest()):
            raise UnauthenticatedError("the token is not the one that this call needs")


class Tls(Struct, frozen=True):
    """Each is PEM. With `client_ca`, a caller must show a certificate that it signed."""

    cert: bytes
    key: bytes
    client_ca: bytes | None

    def __repr__(self) -> str:
        return "Tls(hidden)"

    def context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        # The library reads only files, and the key is not to touch a disk.
        with memory_file() as file:
            file.write(self.cert + self.key)
            file.flush()
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password=_refuse_password)
        if self.client_ca is not None:
            context.verify_mode = ssl.CERT_REQUIRED
            context.load_verify_locations(cadata=self.client_ca.decode())
        return context


def callers_token(path: Path | None) -> str | None:
    """To a server an empty variable is a mistake; to a caller it means no token."""
    token = read_token("token", path) if path or os.environ.get("FRESHRANK_TOKEN") else None
    return token.secret.decode() if token else None


def read_token(name: str, file: Path | None) -> Token | None:
    """From the flag's file, or else from the environment. An empty one is an error, never an open door."""
    variable, flag = f"FRESHRANK_{name.upper()}", f"--{name.replace('_', '-')}-file"
    text = os.environ.get(variable) if file is None else _read_text(flag, file)
    if text is None:
        return None
    if not _TOKEN.fullmatch(text := text.strip()):
        raise SettingsError(
            f"{f'{flag}: {file}' if file else variable} must hold one token, "
            f"of 1 to {MAX_TOKEN_CHARACTERS} printable ASCII characters with no spaces"
        )
    return Token(text.encode())


def read_tls(cert: Path | None, key: Path | None, client_ca: Path | None) -> Tls | None:
    if not (cert or key or client_ca):
        return None
    if not (cert and key):
        raise SettingsError("TLS needs both --tls-cert and --tls-key")
    tls = Tls(
        _read_pem("--tls-cert", cert, "CERTIFICATE"),
        _read_pem("--tls-key", key, "PRIVATE KEY"),
        _read_pem("--tls-client-ca", client_ca, "CERTIFICATE") if client_ca else None,
    )
    try:
        tls.context()
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise SettingsError(f"--tls-key: {key} is not the key of the first certificate in {cert}") from None
        raise SettingsError(f"--tls-cert, --tls-key or --tls-client-ca cannot be used: {error}") from None
    return tls


def _refuse_password() -> str:
    raise SettingsError("--tls-key: the key is encrypted; decrypt it with `openssl pkey`")


def _read_pem(flag: str, file: Path, kind: str) -> bytes:
    blocks = [block for block in _PEM.findall(_read_text(flag, file)) if block.endswith(f"{kind}-----")]
    if not blocks or not all(block.isascii() for block in blocks):
        raise SettingsError(f"{flag}: {file} holds no {kind.lower()} in PEM form")
    return "".join(f"{line.strip()}\n" for block in blocks for line in block.splitlines()).encode()


def _read_text(flag: str, file: Path) -> str:
    try:
        with file.expanduser().open("rb") as stream:
            data = stream.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise SettingsError(f"{flag}: {file} is over the limit of {_MAX_FILE_BYTES} bytes")
        return decode_text(data)
    except OSError as error:
        # The name is left out, in case it is the secret itself, given by mistake.
        raise SettingsError(f"{flag}: cannot read the file that it names: {error.strerror}") from None
    except UnicodeError:
        raise SettingsError(f"{flag}: {file} is not text; certificates and keys must be in PEM form") from None
