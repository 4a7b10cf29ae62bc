import logging

import pytest


@pytest.fixture(autouse=True)
def nothing_raises_on_a_thread():
    """Also catches a read that ends twice, since a future takes only one result."""
    handler, records = logging.Handler(logging.ERROR), []
    handler.emit = records.append
    logger = logging.getLogger("vllm.ascend_kv")
    logger.addHandler(handler)
    yield
    logger.removeHandler(handler)
    assert not [handler.format(record) for record in records]
