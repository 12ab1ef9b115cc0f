import asyncio
import socket
from types import SimpleNamespace

import msgspec
import pytest

from freshrank.gateway import frames, remote
from freshrank.gateway.request_memory import BLOCK_BYTES, BLOCKS, RequestMemory, create_request_memory
from freshrank.gateway.responder import Responder
from freshrank.service.interface import Answer, Call
from session_group.errors import NotFoundError, UnavailableError
from session_group.tensors import Tensor


def call(data):
    return Call("m", None, (), b"key", data, 0, 0.0)


def memories():
    """The gateway's and the processor's."""
    with create_request_memory() as file:
        return RequestMemory(file.fileno()), RequestMemory(file.fileno())


def with_processor(respond, scenario):
    """Runs `scenario(service, far_end)`, where the far end answers by `respond`. Returns the frames that it got."""
    received, (memory, lent) = [], memories()

    def receive(messages):
        received.append(messages)
        lent.lend([message for message in messages if isinstance(message, Call)])
        far_end.send_now([reply for reply in map(respond, messages) if reply])

    async def run():
        nonlocal far_end
        service, far_end = remote.RemoteService(memory), frames.Link(frames.FromGateway, receive)
        for link, end in zip((service.link, far_end), socket.socketpair(), strict=True):
            await asyncio.get_running_loop().create_unix_connection(lambda link=link: link, sock=end)
        watching = asyncio.create_task(service.until_closed())
        await asyncio.wait_for(scenario(service, far_end), 60)
        far_end.close()
        await watching

    far_end = None
    asyncio.run(run())
    return received


def echo(message):
    if isinstance(message, frames.CountRefusal):
        return frames.Reply(message.ticket, None)
    return Answer(message.ticket, 1, [Tensor("y", "UINT8", (len(message.data),), message.data)])


def test_calls_of_one_turn_share_a_frame_and_each_gets_its_own_answer():
    payloads = [bytes([number]) * size for number, size in enumerate([0, 1, 3_000_000, 7])]

    async def scenario(service, _):
        abandoned = service.infer(call(b"gone"))
        waiting = [service.infer(call(payload)) for payload in payloads]
        abandoned.cancel()
        assert [answer.results[0].data for answer in await asyncio.gather(*waiting)] == payloads

    assert [len(frame) for frame in with_processor(echo, scenario)] == [5]


def test_a_block_keeps_its_data_until_the_outcome_and_the_rest_use_the_socket():
    held, sizes = [], [BLOCK_BYTES + 1, BLOCK_BYTES, 100, *[5000] * (BLOCKS + 3)]

    def hold(message):
        held.append(message)

    async def scenario(service, far_end):
        for turn in range(2):
            payloads = [(f"{turn} {number},".encode() * size)[:size] for number, size in enumerate(sizes)]
            waiting = [service.infer(call(payload)) for payload in payloads]
            service.abandon(service._running[max(service._running) - 10][0])
            while len(held) <= len(sizes):
                await asyncio.sleep(0)
            *calls, _ = held
            assert [bool(one.span) for one in calls] == [False, True, False, *[True] * (BLOCKS - 1), *[False] * 4]
            far_end.send_now([echo(one) for one in reversed(calls)])
            assert [answer.results[0].data for answer in await asyncio.gather(*waiting)] == payloads
            held.clear()

    with_processor(hold, scenario)


def test_an_error_keeps_its_kind_and_text():
    async def scenario(service, _):
        with pytest.raises(NotFoundError, match="no such thing"):
            await service.infer(call(b""))

    with_processor(lambda message: frames.Failure.of(message.ticket, NotFoundError("no such thing")), scenario)


def test_calls_fail_when_the_processor_goes():
    async def scenario(service, far_end):
        waiting = service.infer(call(b""))
        far_end.close()
        with pytest.raises(UnavailableError, match="processor has stopped"):
            await waiting
        with pytest.raises(UnavailableError, match="processor has stopped"):
            await service.why_not_ready()

    with_processor(lambda message: None, scenario)


def test_a_backed_up_link_refuses_requests_and_counts_them(monkeypatch):
    monkeypatch.setattr(remote, "MAX_BACKLOG_BYTES", 1000)

    async def scenario(service, _):
        large = service.infer(call(bytes(20_000_000)))
        await asyncio.sleep(0)
        with pytest.raises(UnavailableError, match="wait for the processor"):
            await service.infer(call(b""))
        await large
        assert (await service.infer(call(b"after"))).results[0].data == b"after"

    (refusal,) = with_processor(echo, scenario)[1]
    assert (refusal.model, refusal.kind) == ("m", "unavailable")


def test_a_backed_up_link_refuses_without_waiting_for_the_processor_and_keeps_few_counts(monkeypatch):
    monkeypatch.setattr(remote, "MAX_BACKLOG_BYTES", 1000)
    monkeypatch.setattr(remote, "MAX_UNANSWERED_MESSAGES", 4)

    async def scenario(service, far_end):
        far_end._transport.pause_reading()
        large = service.infer(call(bytes(20_000_000)))
        await asyncio.sleep(0)
        async with asyncio.timeout(5):
            await service.count_refusal("m", NotFoundError("no such thing"))
            for _ in range(10):
                with pytest.raises(UnavailableError, match="wait for the processor"):
                    await service.infer(call(b""))
        far_end._transport.resume_reading()
        await large
        await service.infer(call(b"after"))

    sent = [message for frame in with_processor(echo, scenario) for message in frame]
    assert [message.kind for message in sent[1:-1]] == ["not_found", "unavailable", "unavailable"]


@pytest.mark.parametrize("step", [1, 5, 31, 64, 1000])
def test_frames_arrive_whole_however_they_are_cut_and_whatever_their_size(monkeypatch, step):
    monkeypatch.setattr(frames, "_BUFFER_BYTES", 64)
    sent = [[bytes(range(size))] for size in (*range(130), *range(130, 0, -7))]
    stream = b"".join(len(body).to_bytes(8, "little") + body for body in map(msgspec.msgpack.encode, sent))
    received = []

    async def feed():
        link, rest = frames.Link(bytes, received.extend), stream
        while rest:
            room = link.get_buffer(-1)
            count = min(step, len(room), len(rest))
            assert count
            room[:count], rest = rest[:count], rest[count:]
            link.buffer_updated(count)
        assert len(link.get_buffer(-1)) == 64

    asyncio.run(feed())
    assert received == [message for frame in sent for message in frame]


def test_each_gateway_gets_its_own_part_of_a_batch_though_their_tickets_are_equal():
    batch = []

    def submit_all(calls, sink, handle):
        batch.extend((one, handle, echo(one) if one.data else NotFoundError("no such thing")) for one in calls)
        if len(batch) == 4:
            asyncio.get_running_loop().call_soon(sink, sorted(batch, key=lambda outcome: outcome[0].ticket))
        return calls, []

    async def run():
        own, lent = zip(memories(), memories(), strict=True)
        services = [remote.RemoteService(memory) for memory in own]
        responders = [Responder(SimpleNamespace(submit_all=submit_all), Responder.deliver, memory) for memory in lent]
        for service, responder in zip(services, responders, strict=True):
            for link, end in zip((service.link, responder.link), socket.socketpair(), strict=True):
                await asyncio.get_running_loop().create_unix_connection(lambda link=link: link, sock=end)
        waiting = [services[n].infer(call(data)) for n, data in ((0, b"a"), (0, b"b"), (1, b"c"), (1, b""))]
        outcomes = await asyncio.wait_for(asyncio.gather(*waiting, return_exceptions=True), 60)
        for responder, service in zip(responders, services, strict=True):
            responder.close()
            await service.until_closed()
        return outcomes

    *answers, failure = asyncio.run(run())
    assert [answer.results[0].data for answer in answers] == [b"a", b"b", b"c"]
    assert isinstance(failure, NotFoundError)
