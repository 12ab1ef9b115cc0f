from functools import cache

import pytest

from tests.session_group.items import shops

MODELS = {
    "joint": shops.joint,
    "crossed": lambda: shops.joint(crossed=True),
    "towers": shops.two_towers,
    "einsum": lambda: shops.two_towers("einsum"),
    "matmul": lambda: shops.two_towers("matmul"),
}


@pytest.fixture(scope="session")
def shop_plan(tmp_path_factory):
    return cache(lambda name, **brief: shops.plan_for(MODELS[name](), tmp_path_factory.mktemp("shop"), **brief))
