import pytest

from ovl_tf.layers import engine


@pytest.fixture(params=["fused", "stepped"])
def path(request, monkeypatch):
    monkeypatch.setattr(engine, "wants_gpu", lambda: request.param == "stepped")
    return request.param
