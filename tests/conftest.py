import pytest

from tests import toys


@pytest.fixture
def model():
    return toys.net()


@pytest.fixture(scope="session")
def cavs():
    return toys.fit(toys.net())


@pytest.fixture
def x():
    return toys.scenes(3)


@pytest.fixture
def top(model, x):
    return int(model(x[:1]).argmax())


@pytest.fixture
def quick_bfloat16(monkeypatch):
    """As if any hardware and any model gained from it."""
    monkeypatch.setattr("captum_vtcav.model.tail.has_quick_bfloat16", lambda device: True)
    monkeypatch.setattr("captum_vtcav.model.tail._REDUCED_MACS", 0)
