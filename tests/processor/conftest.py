from contextlib import ExitStack, contextmanager

import pytest

from freshrank import Publisher
from freshrank.config.server import ServerSettings
from freshrank.processor import processor
from freshrank.processor.loading import loader
from tests.processor.serving import Served
from tests.support.models import echo, save


@pytest.fixture(scope="session")
def plans(tmp_path_factory):
    return tmp_path_factory.mktemp("plans")


@pytest.fixture(scope="package")
def serving(plans):
    """Runs a processor in this process. All of them share one loader, which saves starting one for each."""
    shared = loader.Loader(plans)

    class Borrowed:
        def __init__(self, _):
            self.plan, self.close = shared.plan, lambda: None

    @contextmanager
    def run(path, *overrides, wait=True, **flags):
        settings = ServerSettings(**{"device": "cpu", "poll_interval_s": 0.05, "gateways": 0, **flags})
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(processor, "Loader", Borrowed)
            running = processor.Processor(str(path), settings, overrides)
        with running:
            served = Served(running)
            if wait:
                served.settle()
            yield served

    yield run
    shared.close()


@pytest.fixture
def serve(serving):
    """`serving`, until the test ends."""
    with ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(serving(*arguments, **options))


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "models" / "m"


@pytest.fixture
def export(tmp_path):
    return lambda model, **options: save(model, tmp_path / "export" / "model.onnx", **options)


@pytest.fixture
def publisher(folder, export):
    """It has published `echo` as version 1."""
    with Publisher(folder, keep_versions=None) as opened:
        opened.publish(export(echo()))
        yield opened
