"""Each driver's reading of today's spot prices."""

import pytest

from dispatch.model.resources import InstanceType
from tests.cloud.conftest import ACCOUNTS

NAMES = {"ec2": "m6i.large", "azure": "Standard_D2s_v5", "gce": "e2-standard-2"}


@pytest.fixture(params=ACCOUNTS)
def fake(request):
    with ACCOUNTS[request.param]() as fake:
        fake.wanted = NAMES[request.param]
        yield fake


async def test_spot_prices_follow_the_market(fake, connect):
    cloud = connect(DriverParameters={"Location": fake.region})
    types = [InstanceType("spot", fake.wanted, 2, 2**33, 1.0, preemptible=True)]
    before = (await cloud.spot_prices(types))[fake.wanted]
    assert 0 < before < fake.price(fake.wanted) / 2

    fake.price_factor = 2

    assert (await cloud.spot_prices(types))[fake.wanted] == pytest.approx(2 * before, rel=1e-3)
