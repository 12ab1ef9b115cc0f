"""The client's end of one HTTP/2 connection, for many requests with the same headers.

It takes much less CPU for a call than grpcio, with which the load generator is the limit at high rates.
"""

import asyncio
import struct
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import hpack

from freshrank.loadgen.driver.answers import MAX_REPLY_BYTES

_FRAME = struct.Struct(">IBI")  # the length and type, the flags, the stream
_SETTING, _WORD = struct.Struct(">HI"), struct.Struct(">I")
_DATA, _HEADERS, _RST_STREAM, _SETTINGS, _PING, _GOAWAY, _WINDOW_UPDATE, _CONTINUATION = 0, 1, 3, 4, 6, 7, 8, 9
_END_STREAM, _ACK, _END_HEADERS, _PADDED, _PRIORITY = 1, 1, 4, 8, 32
_TABLE_SIZE, _ENABLE_PUSH, _MAX_STREAMS, _INITIAL_WINDOW, _MAX_FRAME = 1, 2, 3, 4, 5
_REFUSED_STREAM, _CANCEL = 7, 8
_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_FIRST_WINDOW, _FIRST_MAX_FRAME, _LARGEST = 65_535, 2**14, 2**31 - 1
_OWN_WINDOW = 2**30  # above any reply, so that only the connection's needs refilling
_MAX_HEADER_BYTES = 2**16
_CACHED_HEADERS = 64


class Exchange:
    """One request, and its reply so far. It has ended once it is given to the connection's `ended`."""

    __slots__ = ("body", "failure", "handle", "headers", "reply", "sent", "stream", "window")

    def __init__(self, handle: Any, body: bytes) -> None:
        self.handle, self.body, self.sent, self.stream, self.window = handle, body, 0, 0, 0
        self.headers: Mapping[str, str] = {}  # with the trailers
        self.reply = bytearray()
        self.failure = ""


def encode_headers(headers: Iterable[tuple[str, str]]) -> bytes:
    """In a form that neither reads nor changes the connection's table, so that every request can use it."""
    encoder = hpack.Encoder()
    encoder.header_table_size = 0
    return encoder.encode([(name, value, True) for name, value in headers], huffman=False)


class Connection(asyncio.Protocol):
    """`ended` is called after each read, with the exchanges that it ended, if any, since there may now be room."""

    def __init__(self, headers: bytes, ended: Callable[[list[Exchange]], None]) -> None:
        self.accepts = True  # new exchanges, now or once there is room
        self.greeted = False  # the server's settings have come
        self.failure = "the server is closing the connection"  # why it no longer accepts
        self.open: dict[int, Exchange] = {}  # by stream, oldest first
        self._parts = [headers[start : start + _FIRST_MAX_FRAME] for start in range(0, len(headers), _FIRST_MAX_FRAME)]
        self._report, self._ended = ended, list[Exchange]()
        self._transport: Any = None
        self._out: list[bytes | memoryview] = []
        self._unread = self._block = b""
        self._blocked: dict[int, Exchange] = {}  # by flow control
        self._next_stream, self._max_streams = 1, 0  # until the server's settings come
        self._window, self._stream_window, self._max_frame = _FIRST_WINDOW, _FIRST_WINDOW, _FIRST_MAX_FRAME
        self._received, self._block_ends_stream = 0, False
        self._decoder, self._decoded = hpack.Decoder(_MAX_HEADER_BYTES), dict[bytes, Mapping[str, str]]()

    def has_room(self) -> bool:
        return self.accepts and len(self.open) < self._max_streams and not self._blocked

    def begin(self, exchange: Exchange) -> None:
        """There must be room. `flush` sends it."""
        exchange.stream = stream = self._next_stream
        self.open[stream], exchange.window, self._next_stream = exchange, self._stream_window, stream + 2
        self.accepts = self._next_stream <= _LARGEST
        for number, part in enumerate(self._parts, 1):
            self._frame(
                _HEADERS if number == 1 else _CONTINUATION, _END_HEADERS * (number == len(self._parts)), stream, part
            )
        self._send_body(exchange)

    def cancel(self, exchange: Exchange) -> None:
        """It will not be reported."""
        del self.open[exchange.stream]
        self._blocked.pop(exchange.stream, None)
        self._frame(_RST_STREAM, 0, exchange.stream, _WORD.pack(_CANCEL))

    def flush(self) -> None:
        out, self._out = self._out, []
        if out and not self._transport.is_closing():
            self._transport.writelines(out)
        if self._transport and not (self.accepts or self.open):
            self._transport.abort()

    def close(self, reason: str) -> None:
        self.accepts, self.failure = False, reason
        for exchange in list(self.open.values()):
            self._end(exchange, reason)
        self._hand_over()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport
        self._out.append(_PREFACE)
        own = (_TABLE_SIZE, 0), (_ENABLE_PUSH, 0), (_INITIAL_WINDOW, _OWN_WINDOW)
        self._frame(_SETTINGS, 0, 0, b"".join(_SETTING.pack(*setting) for setting in own))
        self._frame(_WINDOW_UPDATE, 0, 0, _WORD.pack(_OWN_WINDOW))
        self.flush()

    def connection_lost(self, exc: Exception | None) -> None:
        self.close(str(exc or "") or "closed by the server")

    def data_received(self, data: bytes) -> None:
        data, start = self._unread + data, 0
        try:
            while start + _FRAME.size <= len(data):
                word, flags, stream = _FRAME.unpack_from(data, start)
                if word >> 8 > _FIRST_MAX_FRAME:
                    raise ValueError("a frame is too long")
                if (end := start + _FRAME.size + (word >> 8)) > len(data):
                    break
                self._take_frame(word & 0xFF, flags, stream & _LARGEST, data[start + _FRAME.size : end])
                start = end
        except (ValueError, IndexError, struct.error, hpack.HPACKError) as error:
            return self.close(f"the reply is not HTTP/2 ({error}); is this the HTTP port?")
        self._unread = data[start:]
        for exchange in [self._blocked.pop(stream) for stream in list(self._blocked)]:
            self._send_body(exchange)
        return self._hand_over()

    def _take_frame(self, kind: int, flags: int, stream: int, payload: bytes) -> None:
        exchange = self.open.get(stream)
        if kind == _DATA:
            self._take_data(exchange, flags, payload)
        elif kind in (_HEADERS, _CONTINUATION):
            self._take_headers(exchange, kind, flags, payload)
        elif kind == _WINDOW_UPDATE and not stream:
            self._window += _WORD.unpack(payload)[0] & _LARGEST
        elif kind == _WINDOW_UPDATE and exchange:
            exchange.window += _WORD.unpack(payload)[0] & _LARGEST
        elif kind == _RST_STREAM and exchange:
            self._blocked.pop(stream, None)  # a reset is not answered with another
            code = _WORD.unpack(payload)[0]
            self._end(exchange, "the server refused the call" if code == _REFUSED_STREAM else f"reset with code {code}")
        elif kind == _SETTINGS and not flags & _ACK:
            self._take_settings(dict(_SETTING.iter_unpack(payload)))
        elif kind == _PING and not flags & _ACK:
            self._frame(_PING, _ACK, 0, payload)
        elif kind == _GOAWAY:
            self.accepts, last = False, _WORD.unpack_from(payload)[0] & _LARGEST
            for unheard in [one for number, one in self.open.items() if number > last]:
                self._end(unheard, self.failure)

    def _take_data(self, exchange: Exchange | None, flags: int, payload: bytes) -> None:
        self._received += len(payload)
        if self._received > _OWN_WINDOW // 2:
            self._frame(_WINDOW_UPDATE, 0, 0, _WORD.pack(self._received))
            self._received = 0
        if exchange:
            exchange.reply += _unpadded(payload) if flags & _PADDED else payload
            if len(exchange.reply) > MAX_REPLY_BYTES:
                self.close(f"a reply is over {MAX_REPLY_BYTES} bytes")
            elif flags & _END_STREAM:
                self._end(exchange)

    def _take_headers(self, exchange: Exchange | None, kind: int, flags: int, payload: bytes) -> None:
        if kind == _HEADERS:
            payload = _unpadded(payload) if flags & _PADDED else payload
            self._block, self._block_ends_stream = (
                payload[5:] if flags & _PRIORITY else payload,
                bool(flags & _END_STREAM),
            )
        elif len(block := self._block + payload) <= _MAX_HEADER_BYTES:
            self._block = block
        else:
            raise ValueError(f"its headers are over {_MAX_HEADER_BYTES} bytes")
        if flags & _END_HEADERS:
            headers = self._decoded.get(self._block) or self._decode(self._block)
            if exchange:
                exchange.headers = {**exchange.headers, **headers}
                if self._block_ends_stream:
                    self._end(exchange)

    def _decode(self, block: bytes) -> Mapping[str, str]:
        """Once the server has emptied its table, as our settings ask, equal bytes mean equal headers."""
        pairs: Any = self._decoder.decode(block, raw=True)
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in pairs}
        if self._decoder.header_table_size or len(self._decoded) >= _CACHED_HEADERS:
            self._decoded.clear()
        else:
            self._decoded[block] = headers
        return headers

    def _take_settings(self, settings: Mapping[int, int]) -> None:
        self._max_streams = settings.get(_MAX_STREAMS, self._max_streams if self.greeted else _LARGEST)
        self._max_frame, self.greeted = max(_FIRST_MAX_FRAME, settings.get(_MAX_FRAME, self._max_frame)), True
        change = settings.get(_INITIAL_WINDOW, self._stream_window) - self._stream_window
        self._stream_window += change
        for exchange in self.open.values():
            exchange.window += change
        self._frame(_SETTINGS, _ACK, 0, b"")

    def _send_body(self, exchange: Exchange) -> None:
        body = memoryview(exchange.body)
        while (size := min(len(body) - exchange.sent, self._max_frame, self._window, exchange.window)) > 0:
            start, exchange.sent = exchange.sent, exchange.sent + size
            self._window, exchange.window = self._window - size, exchange.window - size
            self._frame(_DATA, _END_STREAM * (exchange.sent == len(body)), exchange.stream, body[start : exchange.sent])
        if exchange.sent < len(body):
            self._blocked[exchange.stream] = exchange

    def _frame(self, kind: int, flags: int, stream: int, payload: bytes | memoryview) -> None:
        self._out += _FRAME.pack(len(payload) << 8 | kind, flags, stream), payload

    def _end(self, exchange: Exchange, failure: str = "") -> None:
        if exchange.stream in self._blocked:  # it was answered before all of it had been sent
            self.cancel(exchange)
        else:
            del self.open[exchange.stream]
        exchange.failure = failure
        self._ended.append(exchange)

    def _hand_over(self) -> None:
        ended, self._ended = self._ended, []
        self._report(ended)
        self.flush()


def _unpadded(payload: bytes) -> bytes:
    return payload[1 : len(payload) - payload[0]]
