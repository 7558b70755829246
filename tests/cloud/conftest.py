import pytest

from dispatch.cloud.remote import replies, wire
from tests.cloud.orders import SET_ID, driver
from tests.support.fake_azure import FakeAzure
from tests.support.fake_azure_account import FakeAzureAccount
from tests.support.fake_ec2 import FakeEc2
from tests.support.fake_ec2_account import FakeEc2Account
from tests.support.fake_gce import FakeGce
from tests.support.fake_gce_account import FakeGceAccount

FAKES = {"ec2": FakeEc2, "azure": FakeAzure, "gce": FakeGce}
ACCOUNTS = {"ec2": FakeEc2Account, "azure": FakeAzureAccount, "gce": FakeGceAccount}


@pytest.fixture
def short_pauses(monkeypatch):
    monkeypatch.setattr(wire, "FIRST_PAUSE", 0.001)
    monkeypatch.setattr(replies, "FIRST_POLL", 0.001)


@pytest.fixture(params=FAKES)
def fake(request):
    """Each cloud in turn, unless a test's module or `only` says which."""
    with FAKES[request.param]() as fake:
        yield fake


def only(*names):
    return pytest.mark.parametrize("fake", names, indirect=True)


@pytest.fixture
async def connect(fake, short_pauses):
    """Makes drivers for the fake. Keywords are keys of CloudVMs."""
    clouds = []

    def connect(set_id=SET_ID, sections=(), **keys):
        clouds.append(driver(fake.cloud_vms(**keys), set_id, **dict(sections)))
        return clouds[-1]

    yield connect
    for cloud in clouds:
        await cloud.close()


@pytest.fixture
def cloud(connect):
    return connect()
