"""HTTP bodies: read within the size limit, and compressed with gzip or deflate."""

import asyncio
import re
import zlib
from collections.abc import Callable
from functools import lru_cache
from typing import TypeAlias

from starlette.requests import ClientDisconnect
from starlette.types import Receive

from session_group.errors import InvalidRequestError, TooLargeError
from session_group.tensors import quote

# Most clients offer gzip unasked, and on a usual reply it would cost more time than it saves.
MIN_COMPRESSED_BYTES = 16 * 2**10
MAX_OPTIONS_BYTES = 32 * 2**10

# It is told how many bytes a request has in memory so far, and raises if there is no room for them.
Hold: TypeAlias = Callable[[int], None]

_STEP_BYTES = 256 * 2**10
_WINDOW_BITS = {b"gzip": 31, b"x-gzip": 31, b"deflate": 15}
_BARE_DEFLATE = -15
_REFUSED = re.compile(rb"q=0(\.0*)?")


async def read_body(receive: Receive, headers: dict[bytes, bytes], limit: int, hold: Hold) -> bytes:
    """The body, decompressed. It is refused as soon as it is known to be over `limit`, before or after that."""
    if (byte_count(headers, b"content-length") or 0) > limit:
        raise _too_large(limit)
    chunks, size, more = [], 0, True
    while more:
        message = await receive()
        if message["type"] != "http.request":
            raise ClientDisconnect
        chunks.append(chunk := message.get("body", b""))
        if (size := size + len(chunk)) > limit:
            raise _too_large(limit)
        hold(size)
        more = message.get("more_body", False)
    body, encoding = b"".join(chunks), headers.get(b"content-encoding")
    chunks.clear()
    return body if encoding is None else await decompress(body, encoding.strip().lower(), limit, hold)


async def read_options_body(receive: Receive, headers: dict[bytes, bytes]) -> bytes:
    """The body of a route that takes no tensors. Like headers, it is too small to count as bytes in flight."""
    try:
        return await read_body(receive, headers, MAX_OPTIONS_BYTES, lambda _: None)
    except TooLargeError:
        raise TooLargeError(f"the body is over this route's limit of {MAX_OPTIONS_BYTES} bytes") from None


def byte_count(headers: dict[bytes, bytes], name: bytes) -> int | None:
    value = headers.get(name)
    if value is None:
        return None
    if not value.strip().isdigit() or len(value) > 20:
        raise InvalidRequestError(f"header {name.decode()}: {quote(value.decode('latin-1'))} is not a number of bytes")
    return int(value)


async def decompress(body: bytes, encoding: bytes, limit: int, hold: Hold) -> bytes:
    """In steps, between which the event loop serves others."""
    if encoding in (b"", b"identity"):
        return body
    if encoding not in _WINDOW_BITS:
        raise InvalidRequestError(f"Content-Encoding {quote(encoding.decode('latin-1'))} is not gzip or deflate")
    # Some clients leave out the zlib wrapper that "deflate" calls for.
    wrapped = len(body) > 1 and body[0] & 0x0F == zlib.DEFLATED and int.from_bytes(body[:2]) % 31 == 0
    stream = zlib.decompressobj(_BARE_DEFLATE if encoding == b"deflate" and not wrapped else _WINDOW_BITS[encoding])
    pieces, size, start = [], 0, 0
    while True:
        if not (compressed := stream.unconsumed_tail):
            compressed, start = body[start : start + _STEP_BYTES], start + _STEP_BYTES
        try:
            pieces.append(piece := stream.decompress(compressed, _STEP_BYTES))
        except zlib.error as error:
            raise InvalidRequestError(f"the body is not valid {encoding.decode()}: {error}") from None
        if (size := size + len(piece)) > limit:
            raise _too_large(limit)
        hold(max(size, len(body)))
        if stream.eof or not (compressed or piece):
            break
        await asyncio.sleep(0)
    if not stream.eof or stream.unused_data or start < len(body):
        raise InvalidRequestError(f"the body is not one whole {encoding.decode()} stream")
    return b"".join(pieces)


def compress(body: bytes, accepted: bytes) -> tuple[bytes, bytes | None]:
    """The body to send for an Accept-Encoding header, and its Content-Encoding if it has one."""
    if len(body) < MIN_COMPRESSED_BYTES or (encoding := _choose_encoding(accepted[:256])) is None:
        return body, None
    return zlib.compress(body, 1, _WINDOW_BITS[encoding]), encoding


@lru_cache(64)
def _choose_encoding(accepted: bytes) -> bytes | None:
    for choice in accepted.lower().replace(b" ", b"").split(b","):
        name, _, weight = choice.partition(b";")
        if name in _WINDOW_BITS and not _REFUSED.fullmatch(weight):
            return name
    return None


def _too_large(limit: int) -> TooLargeError:
    return TooLargeError(f"the request is over the limit of {limit} bytes; send less or raise --max-request-bytes")
