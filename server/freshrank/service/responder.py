"""The processor's end of one gateway's link."""

import asyncio

from freshrank.service import frames
from freshrank.service.dispatcher import Dispatcher, as_failure
from freshrank.service.interface import Answer, Call
from session_group.request import Request


class Responder:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self.link = frames.Link(frames.FromGateway, self._receive)
        self.listening = asyncio.Event()
        self._dispatcher = dispatcher
        self._sink = dispatcher.sink(self._deliver)

    def _receive(self, messages: list[frames.FromGateway]) -> None:
        submit, sink = self._dispatcher.submit, self._sink
        for message in messages:
            if isinstance(message, Call):
                submit(message, sink, message.ticket)
            elif isinstance(message, frames.Listening):
                self.listening.set()
            else:
                self.link.send(self._reply(message))

    def _reply(self, question: frames.Question) -> frames.Reply | frames.Failure:
        try:
            match question:
                case frames.AskReady():
                    return frames.Reply(question.ticket, self._dispatcher.why_not_ready())
                case frames.AskMetadata():
                    return frames.Reply(question.ticket, self._dispatcher.metadata(question.model, question.version))
                case frames.CountRefusal():
                    self._dispatcher.count_failure(question.model, question.kind)
                    return frames.Reply(question.ticket, None)
        except Exception as error:
            return frames.Failure.of(question.ticket, as_failure(error))

    def _deliver(self, requests: list[Request]) -> None:
        self.link.send_now(
            [
                Answer(request.context[1], request.version or 0, request.results)
                if request.error is None
                else frames.Failure.of(request.context[1], request.error)
                for request in requests
            ]
        )
