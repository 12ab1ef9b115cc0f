"""The blocking client and the asyncio one. Each only carries out the steps of `Calls`."""

import asyncio
import functools
import time
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import grpc

from freshrank_client._calls import Calls, Pause, Send, Steps
from freshrank_client._errors import ClientError, from_rpc_error
from freshrank_client._targets import channel_options

__all__ = ["AsyncClient", "Client", "channel_options"]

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
                        for connection in step.connections:
                            await connection.channel.close()
                except grpc.RpcError as error:
                    failure = from_rpc_error(error)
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


class Client(Calls):
    """Calls a server, or its replicas, and blocks for the answer. Threads may share it."""

    _grpc = grpc

    predict = _blocking(Calls._predict)
    rank = _blocking(Calls._rank)
    metadata = _blocking(Calls._metadata)
    is_ready = _blocking(Calls._is_ready)
    wait_for_version = _blocking(Calls._wait_for_version)
    close = _blocking(Calls._close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(Calls):
    """`Client` for asyncio: the same calls, awaited. The tasks of one event loop may share it."""

    _grpc = grpc.aio

    predict = _awaiting(Calls._predict)
    rank = _awaiting(Calls._rank)
    metadata = _awaiting(Calls._metadata)
    is_ready = _awaiting(Calls._is_ready)
    wait_for_version = _awaiting(Calls._wait_for_version)
    close = _awaiting(Calls._close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
