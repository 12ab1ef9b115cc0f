"""The ways in which callers of a PAI-EAS service show that they hold its token."""

import base64
import hashlib
import hmac
import time
from datetime import UTC
from email.utils import parsedate_to_datetime

from freshrank.config.access import Token, UnauthenticatedError
from session_group.tensors import quote

# The Python client labels its local time GMT, and time zones reach 14 hours from it.
MAX_CLOCK_GAP_S = 15 * 3600


def check_caller(token: Token, path: str, headers: dict[bytes, bytes]) -> None:
    """From the headers alone, so that a stranger's body is never read."""
    given = headers.get(b"authorization", b"").strip()
    if not given:
        raise UnauthenticatedError("this call needs a token: sign with it, or send it as the Authorization header")
    scheme, space, proof = given.partition(b" ")
    if scheme.lower() != b"eas" or not space:
        token.check(given if space else b"Bearer " + given)
        return
    digest, content_type, date = (headers.get(name, b"") for name in (b"content-md5", b"content-type", b"date"))
    signed = b"\n".join([b"POST", digest, content_type, date, path.encode(errors="replace")])
    if not hmac.compare_digest(proof.strip(), base64.b64encode(hmac.digest(token.secret, signed, "sha1"))):
        raise UnauthenticatedError("the EAS signature is not that of this request under this server's token")
    if not digest:
        raise UnauthenticatedError("a signed request needs a Content-MD5 header")
    if not _is_recent(text := date.decode("latin-1")):
        hours = MAX_CLOCK_GAP_S // 3600
        raise UnauthenticatedError(f"header Date: {quote(text)} is not within {hours} hours of the server's clock")


def body_matches(headers: dict[bytes, bytes], body: bytes) -> bool:
    """A signature covers the body only through its Content-MD5, which is hexadecimal, or base64 as in HTTP."""
    given = headers.get(b"content-md5")
    if not given:
        return True
    digest = hashlib.md5(body, usedforsecurity=False).digest()
    return given.lower() == digest.hex().encode() or given == base64.b64encode(digest)


def _is_recent(date: str) -> bool:
    try:
        sent = parsedate_to_datetime(date)
        return abs(sent.replace(tzinfo=sent.tzinfo or UTC).timestamp() - time.time()) <= MAX_CLOCK_GAP_S
    except (ValueError, OverflowError):
        return False
