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
