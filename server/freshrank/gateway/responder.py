"""The processor's end of one gateway's link."""

import asyncio
from collections import defaultdict
from typing import Any

from freshrank.gateway import frames
from freshrank.gateway.request_memory import RequestMemory
from freshrank.processor.dispatcher import Dispatcher, as_failure
from freshrank.service.interface import Answer, Call, Outcome
from session_group.request import Request, Sink


class Responder:
    def __init__(self, dispatcher: Dispatcher, sink: Sink, memory: RequestMemory) -> None:
        """`sink` is the dispatcher's for `deliver`. All gateways share it, so a batch is finished and counted once."""
        self.link = frames.Link(frames.FromGateway, self._receive)
        self.listening = asyncio.Event()
        self._dispatcher = dispatcher
        self._sink, self._memory = sink, memory
        self._running: dict[int, Request] = {}
        self._orders: set[asyncio.Task[None]] = set()

    def close(self) -> None:
        """The gateway's callers went with it, so what they left waiting is not run."""
        self.link.close()
        for request in self._running.values():
            request.abandoned = True
        del self._memory  # this object waits for a collection, which is rare

    def _receive(self, messages: list[frames.FromGateway]) -> None:
        if calls := [message for message in messages if isinstance(message, Call)]:
            self._submit(calls)
        if len(calls) == len(messages):
            return
        for message in messages:
            if isinstance(message, frames.Abandon):
                if request := self._running.get(message.ticket):
                    request.abandoned = True
            elif isinstance(message, frames.Listening):
                self.listening.set()
            elif isinstance(message, frames.Control):
                self._orders.add(task := asyncio.create_task(self._control(message)))
                task.add_done_callback(self._orders.discard)
            elif not isinstance(message, Call):
                self.link.send(self._reply(message))

    def _submit(self, calls: list[Call]) -> None:
        self._memory.lend(calls)
        requests, refusals = self._dispatcher.submit_all(calls, self._sink, self)
        for call, request in zip(calls, requests, strict=True):
            self._running[call.ticket] = request
        for call, error in refusals:
            del self._running[call.ticket]
            self.link.send(frames.Failure.of(call.ticket, error))

    async def _control(self, order: frames.Control) -> None:
        try:
            await self._dispatcher.control(order.model, order.load)
        except Exception as error:
            self.link.send(frames.Failure.of(order.ticket, as_failure(error)))
        else:
            self.link.send(frames.Reply(order.ticket, None))

    def _reply(self, question: frames.Question) -> frames.FromProcessor:
        dispatcher, ticket = self._dispatcher, question.ticket
        try:
            match question:
                case frames.AskLive():
                    return frames.Reply(ticket, dispatcher.why_not_live())
                case frames.AskReady():
                    return frames.Reply(ticket, dispatcher.why_not_ready())
                case frames.AskMetadata():
                    return frames.Reply(ticket, dispatcher.metadata(question.model, question.version))
                case frames.AskExample():
                    return frames.Example(ticket, dispatcher.example(question.model))
                case frames.AskSummaries():
                    return frames.Reply(ticket, dispatcher.summaries())
                case frames.AskMaxBatchSize():
                    return frames.Reply(ticket, dispatcher.max_batch_size(question.model))
                case frames.CheckLayout():
                    dispatcher.check_layout(question.model, question.version, question.layout_key)
                    return frames.Reply(ticket, None)
                case frames.CountRefusal():
                    dispatcher.count_refusal(question.model, question.kind, question.text, question.request_id)
                    return frames.Reply(ticket, None)
        except Exception as error:
            return frames.Failure.of(ticket, as_failure(error))

    @staticmethod
    def deliver(outcomes: list[tuple[Call, Any, Outcome]]) -> None:
        """Sends one frame to each gateway that has a call in the batch."""
        replies: defaultdict[Responder, list[Answer | frames.Failure]] = defaultdict(list)
        for call, responder, outcome in outcomes:
            del responder._running[call.ticket]
            reply = outcome if isinstance(outcome, Answer) else frames.Failure.of(call.ticket, outcome)
            replies[responder].append(reply)
        for responder, messages in replies.items():
            responder.link.send_now(messages)
