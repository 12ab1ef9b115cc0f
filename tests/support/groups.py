"""A session group that serves its own versions, through the record and the switch that a processor uses."""

from freshrank.processor.model import Model
from freshrank.processor.versions import Retained, Versions
from session_group.group import SessionGroup


class ServedGroup(SessionGroup):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._model = Model("m")
        self._switch([Retained(self.newest, self)])

    def submit(self, request, version=None):
        return super().submit(request, version) if version else self._model.submit(request)

    def apply(self, *arguments):
        self._switch([*self._retained, Retained(super().apply(*arguments), self)])
        return self.newest

    def retain(self, numbers):
        self._switch([entry for entry in self._retained if entry.number in numbers or entry.version is self.newest])
        super().retain(numbers)

    def _switch(self, retained):
        self._retained = retained
        self._model.switch(Versions(retained))
