"""The blocking client and the asyncio one. Each only carries out the steps of `Calls`."""

import asyncio
import contextlib
import functools
import time
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import grpc

from freshrank_client import _stream
from freshrank_client._calls import Calls, Close, Pause, Send, Steps
from freshrank_client._errors import ClientError, from_rpc_error

P = ParamSpec("P")
T = TypeVar("T")


def _blocking(call: Callable[Concatenate[Calls, P], Steps[T]]) -> Callable[Concatenate[Calls, P], T]:
    @functools.wraps(call)
    def run(client: Calls, /, *args: P.args, **kwargs: P.kwargs) -> T:
        steps = call(client, *args, **kwargs)
        try:
            step = next(steps)
            while True:
                reply = b""
                try:
                    if isinstance(step, Send):
                        reply = client._start(step)
                    elif isinstance(step, Pause):
                        time.sleep(step.seconds)
                    else:
                        for connection in step.connections:
                            connection.channel.close()
                except grpc.RpcError as error:
                    failure = from_rpc_error(error)
                except ValueError as error:  # another thread has closed the channel
                    failure = ClientError(str(error))
                else:
                    step = steps.send(reply)
                    continue
                step = steps.throw(failure)
        except StopIteration as end:
            result: T = end.value
            return result
        finally:
            steps.close()

    return run


def _awaiting(
    call: Callable[Concatenate[Calls, P], Steps[T]],
) -> Callable[Concatenate[Calls, P], Coroutine[Any, Any, T]]:
    @functools.wraps(call)
    async def run(client: Calls, /, *args: P.args, **kwargs: P.kwargs) -> T:
        steps = call(client, *args, **kwargs)
        try:
            step = next(steps)
            while True:
                reply = b""
                try:
                    if isinstance(step, Send):
                        reply = await client._start(step)
                    elif isinstance(step, Pause):
                        await asyncio.sleep(step.seconds)
                    else:
                        await _close(step)
                except grpc.RpcError as error:
                    failure = from_rpc_error(error)
                except ClientError as error:
                    failure = error
                except grpc.aio.UsageError as error:  # the channel has been closed
                    failure = ClientError(str(error))
                except asyncio.CancelledError:
                    # gRPC reports a closed channel this way too, to a task that nobody has cancelled.
                    if (task := asyncio.current_task()) is None or task.cancelling():
                        raise
                    failure = ClientError("the client was closed during the call")
                else:
                    step = steps.send(reply)
                    continue
                step = steps.throw(failure)
        except StopIteration as end:
            result: T = end.value
            return result
        finally:
            steps.close()

    return run


async def _close(step: Close) -> None:
    try:
        if step.last:
            await asyncio.gather(*(stream.finish() for one in step.connections for stream in one.streams or ()))
    finally:
        for connection in step.connections:
            await connection.channel.close()


class Client(Calls):
    """Calls a server, or its replicas, and blocks for the answer. Threads may share it."""

    _grpc = grpc

    predict = _blocking(Calls._predict)
    rank = _blocking(Calls._rank)
    recommend = _blocking(Calls._recommend)
    metadata = _blocking(Calls._metadata)
    is_ready = _blocking(Calls._is_ready)
    wait_for_version = _blocking(Calls._wait_for_version)
    close = _blocking(Calls._close)

    @staticmethod
    def _is_connected(channel: Any) -> bool:
        # The public way, `subscribe`, keeps a polling thread for each channel.
        while hasattr(channel, "_channel"):  # a tracing library's interceptor adds a layer
            channel = channel._channel
        try:
            return bool(channel.check_connectivity_state(True) == grpc.ChannelConnectivity.READY.value[0])
        except AttributeError:  # it is not grpcio's own, so only failed calls will tell
            return True
        except ValueError:  # another thread has closed the channel
            return False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(Calls):
    """`Client` for asyncio: the same calls, awaited. The tasks of one event loop may share it."""

    _grpc = grpc.aio

    predict = _awaiting(Calls._predict)
    rank = _awaiting(Calls._rank)
    recommend = _awaiting(Calls._recommend)
    metadata = _awaiting(Calls._metadata)
    is_ready = _awaiting(Calls._is_ready)
    wait_for_version = _awaiting(Calls._wait_for_version)
    close = _awaiting(Calls._close)

    @staticmethod
    def _is_connected(channel: Any) -> bool:
        return channel.get_state(try_to_connect=True) is grpc.ChannelConnectivity.READY

    def _start(self, step: Send) -> Any:
        if self._streams and step.method == "ModelInfer" and len(step.request) <= _stream.MAX_REQUEST_BYTES:
            return self._on_a_stream(step)
        return super()._start(step)

    async def _on_a_stream(self, step: Send) -> Any:
        connection, deadline = step.connection, time.monotonic() + step.timeout_s
        if (streams := connection.streams) is None:
            # Streams opened while a name's addresses are still connecting would all go to the first that did.
            reply = await super()._start(step)
            connection.streams = connection.streams or deque()
            return reply
        stream = streams.popleft() if len(streams) >= self._streams else None
        if stream is None or stream.ended:
            stream = _stream.Stream(connection.channel.stream_stream(_stream.METHOD)(metadata=self._token))
        streams.append(stream)
        if not stream.full:
            with contextlib.suppress(_stream.BrokenStreamError):
                return await stream.infer(step.request, step.timeout_s)
        return await super()._start(step._replace(timeout_s=deadline - time.monotonic()))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
