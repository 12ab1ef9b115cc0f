import pytest

from tests.deploy.chart import Helm
from tests.deploy.image import build_cpu_image


@pytest.fixture(scope="session")
def helm(tmp_path_factory):
    return Helm(tmp_path_factory.mktemp("helm"))


@pytest.fixture(scope="session")
def image(tmp_path_factory):
    return build_cpu_image(tmp_path_factory.mktemp("image"))
