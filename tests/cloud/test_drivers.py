"""The three real drivers, against fakes that page, lag, throttle, run out and lose replies."""

import asyncio
import base64
import itertools
import threading

import pytest

from dispatch.cloud.remote import errors, wire
from dispatch.model.cloud import (
    BadCredentials,
    BadRequest,
    CloudError,
    FamilyQuotaExceeded,
    NoCapacity,
    Power,
    QuotaExceeded,
    RateLimited,
)
from tests.cloud.conftest import only
from tests.cloud.orders import GIB, PUBLIC_KEY, billed, order
from tests.support.fake_cloud import HANG, LOSE_REPLY, LOSE_REQUEST, THROTTLE, Answer
from tests.support.waiting import eventually


async def failure(call):
    with pytest.raises(CloudError) as raised:
        await call
    return raised.value


async def test_a_driver_that_is_only_made_does_nothing(fake, connect):
    threads = set(threading.enumerate())
    connect()
    assert not fake.calls
    assert set(threading.enumerate()) <= threads


async def test_a_plain_order_gets_nothing_extra(fake, cloud):
    wanted = order(fake.small)

    vm = await cloud.create(wanted)

    made = fake.vms[vm.id]
    assert (made.type, made.user_data, made.key) == (fake.small, wanted.user_data, PUBLIC_KEY)
    assert (made.spot, made.scratch_gib, made.identity, made.public) == (False, 0, "", False)
    assert vm.address == (await billed(cloud))[vm.id].address == made.private_address


async def test_all_that_can_be_ordered_is_made_and_goes_with_the_vm(fake, connect):
    cloud = connect(DriverParameters={"PublicIP": True, **fake.identity})

    vm = await cloud.create(order(fake.small, preemptible=True, added_scratch=20 * GIB + 1))

    made = fake.vms[vm.id]
    assert (made.spot, made.scratch_gib, [made.identity]) == (True, 21, [*fake.identity.values()])
    assert vm.address == (await billed(cloud))[vm.id].address == made.public_address != ""
    await cloud.destroy(vm.id)
    assert fake.resources() == []


async def test_no_key_is_sent_if_the_image_has_it(fake, connect):
    vm = await connect(DeployPublicKey=False).create(order(fake.small))
    assert fake.vms[vm.id].key == ""


async def test_tag_key_prefix_names_the_tag_that_makes_a_vm_ours(fake, connect):
    cloud = connect(TagKeyPrefix="Lab:")
    vm = await cloud.create(order(fake.small, set_id="left by another tool"))
    assert "Lab:InstanceSetID" in (await billed(cloud))[vm.id].tags


async def test_sixty_vms_are_listed_from_pages_of_fifty_or_not_at_all(fake, cloud):
    made = await asyncio.gather(*(cloud.create(order(fake.small)) for _ in range(60)))

    listed = await billed(cloud)
    assert fake.count("list") == 2
    assert {vm.id: vm.address for vm in made} == {vm.id: vm.address for vm in listed.values()}

    for fault in (LOSE_REPLY, THROTTLE, Answer(502, "<html>Bad Gateway</html>")):
        fake.upon("list", None, *[fault] * wire.ATTEMPTS)
        await failure(cloud.list())
        fake.upon("list", None, fault)
        assert len(await cloud.list()) == 60


async def test_a_lagging_list_leaves_a_vm_out_and_then_gives_no_address(fake, cloud):
    fake.lag = 1
    await cloud.create(order(fake.small))

    listings = [[bool(vm.address) for vm in await cloud.list()] for _ in range(3)]

    assert listings == [[], [False], [True]]


async def test_a_stopped_vm_is_off_and_billed_until_it_is_destroyed(fake, cloud):
    stopped, running = [await cloud.create(order(fake.small, added_scratch=GIB)) for _ in range(2)]

    fake.stop(stopped.id)

    power = {vm.id: vm.power for vm in await cloud.list()}
    assert power == {stopped.id: Power.OFF, running.id: Power.ON}
    await asyncio.gather(cloud.destroy(stopped.id), cloud.destroy(running.id))
    assert fake.resources() == []


async def test_a_reclaimed_spot_vm_leaves_nothing_to_bill(fake, cloud):
    vm = await cloud.create(order(fake.small, preemptible=True, added_scratch=GIB))
    fake.reclaim(vm.id)
    assert await billed(cloud) == {}
    assert fake.resources() == []


async def test_tagging_a_vm_that_never_was_is_an_error(cloud):
    assert type(await failure(cloud.set_tags("i-0123456789abcdef0", {"Note": "x"}))) is BadRequest


async def test_tags_set_at_once_are_all_kept(fake, cloud):
    vm = await cloud.create(order(fake.small))
    await asyncio.gather(*(cloud.set_tags(vm.id, {name: "set"}) for name in "ABC"))
    assert (await billed(cloud))[vm.id].tags.keys() >= set("ABC")


@pytest.mark.parametrize("fault", [LOSE_REPLY, LOSE_REQUEST, Answer(500, "oops")])
async def test_writes_that_go_unanswered_are_repeated_and_work_once(fake, cloud, fault):
    for name in ("create", "set_tags", "destroy"):
        fake.upon(name, fault)

    vm = await cloud.create(order(fake.small))
    await cloud.set_tags(vm.id, {"Note": "x"})
    assert {vm.id: vm.tags["Note"] for vm in await cloud.list()} == {vm.id: "x"}
    await cloud.destroy(vm.id)

    assert fake.resources() == []


@pytest.mark.parametrize("then", [LOSE_REQUEST, THROTTLE, Answer(400, "no"), Answer(403, "no")])
async def test_a_create_that_may_have_worked_never_claims_that_it_did_not(fake, cloud, then):
    fake.upon("create", LOSE_REPLY, *[then] * (wire.ATTEMPTS - 1))

    assert type(await failure(cloud.create(order(fake.small)))) is CloudError

    (vm,) = await cloud.list()
    assert vm.address


@only("azure", "gce")
@pytest.mark.parametrize("fault", [THROTTLE, Answer(403, "no")])
async def test_nor_does_one_whose_operation_cannot_be_followed(fake, cloud, fault):
    fake.operations_take = 1 if fake.driver == "gce" else 0  # Azure's VMs have one regardless
    fake.upon("operation", *[fault] * wire.ATTEMPTS)

    assert type(await failure(cloud.create(order(fake.small)))) is CloudError
    assert len(await cloud.list()) == 1


@only("azure", "gce")
async def test_a_vm_is_not_listed_while_the_cloud_may_yet_fail_to_make_it(fake, cloud):
    fake.operations_take = 1 if fake.driver == "gce" else 0
    listed = threading.Event()
    fake.upon("operation", lambda: listed.wait(60))
    creating = asyncio.create_task(cloud.create(order(fake.small)))
    await eventually(lambda: fake.count("operation"))

    assert fake.vms and await cloud.list() == []

    listed.set()
    assert [(await creating).id] == list(await billed(cloud))


@pytest.mark.parametrize(
    ("stage", "error_type"),
    [
        (lambda fake: setattr(fake, "quota", 0), QuotaExceeded),
        (lambda fake: fake.group_quota_reached.add(fake.small), FamilyQuotaExceeded),
        (lambda fake: fake.sold_out.add(fake.small), NoCapacity),
        (lambda fake: fake.upon("create", THROTTLE), RateLimited),
        (lambda fake: setattr(fake, "image", "") or setattr(fake, "images", ()), BadRequest),
    ],
)
async def test_a_refusal_has_its_type_is_not_repeated_and_leaves_nothing(
    fake, connect, stage, error_type
):
    cloud = connect(DriverParameters={"PublicIP": True})
    fake.operations_take = 2
    stage(fake)

    assert isinstance(await failure(cloud.create(order(fake.small, added_scratch=GIB))), error_type)

    assert (fake.count("create") or fake.count("DescribeImages")) == 1
    assert fake.resources() == []


async def test_quota_groups_keep_families_and_spot_apart(fake, cloud):
    spot = order(fake.small, preemptible=True)
    types = [order(fake.small).type, order(fake.large).type, spot.type]
    assert len(set(map(cloud.quota_group, types))) == 3


async def test_a_wrong_image_is_told_in_the_clouds_words(fake, connect):
    error = await failure(connect(ImageID="no-such-image").create(order(fake.small)))
    assert "no-such-image" in str(error) and "notfound" in str(error).lower()


async def test_a_wrong_secret_is_tried_once_and_never_shown(fake, connect):
    error = await failure(connect(DriverParameters=fake.wrong_secret).list())

    assert type(error) is BadCredentials
    assert len(fake.calls) - fake.count("discovery") == 1
    assert "not-the-secret" not in str(error)


async def test_an_endpoint_that_libcloud_cannot_read_is_explained(fake, connect):
    the_fake_by_ipv6 = fake.url.replace("127.0.0.1", "[::ffff:127.0.0.1]")
    error = await failure(connect(DriverParameters={"Endpoint": the_fake_by_ipv6}).list())
    assert type(error) is BadRequest and "Endpoint" in str(error)


async def test_a_blank_key_is_named(fake, connect, monkeypatch):
    monkeypatch.delenv("AWS_REGION", raising=False)
    key = {"ec2": "Region", "azure": "ResourceGroup", "gce": "Project"}[fake.driver]
    error = await failure(connect(DriverParameters={key: ""}).list())
    assert type(error) is BadRequest and f"DriverParameters has no {key}" in str(error)


async def test_what_the_cloud_quotes_back_is_made_fit_to_show(fake, cloud):
    wanted = order(fake.small)
    secret = wanted.tags["ArvadosInstanceSecret"]
    encoded = base64.b64encode(wanted.user_data.encode()).decode()
    await cloud.list()
    quoted = f"bad\x1b[2J\nvalue {secret} {encoded} {' '.join(fake.tokens)} {'x' * 10_000}"
    fake.upon("create", Answer(400, quoted))

    words = str(await failure(cloud.create(wanted)))

    assert "bad [2J value [hidden] [hidden]" in words
    assert "token-" not in words and len(words) <= errors.MAX_MESSAGE


async def test_a_long_retry_after_is_passed_on_and_not_waited_for(fake, cloud):
    throttled = fake.throttled()
    throttled.headers["Retry-After"] = "90"
    fake.upon("list", throttled)

    error = await failure(cloud.list())

    assert (type(error), error.retry_after) == (RateLimited, 90)


async def test_requests_keep_to_the_rate(fake, connect):
    cloud = connect(MaxCloudOpsPerSecond=50)
    started = asyncio.get_running_loop().time()

    await asyncio.gather(*(cloud.list() for _ in range(10)))

    arrivals = sorted(call.at for call in fake.calls if call.name == "list")
    assert all(at - started >= turn / 50 - 0.005 for turn, at in enumerate(arrivals))


async def test_a_silent_cloud_holds_up_neither_the_loop_nor_other_calls(fake, cloud):
    fake.upon("list", HANG)
    stuck = asyncio.create_task(cloud.list())
    await eventually(lambda: fake.count("list"))

    await cloud.create(order(fake.small))

    assert not stuck.done()
    stuck.cancel()


async def test_each_request_has_a_timeout(fake, connect, monkeypatch):
    monkeypatch.setattr(wire, "TIMEOUT", 0.5)
    monkeypatch.setattr(wire, "ATTEMPTS", 1)
    fake.upon("list", HANG)
    assert "timed out" in str(await failure(connect().list()))


@only("azure", "gce")
async def test_an_operation_that_never_ends_is_given_up(fake, cloud, monkeypatch):
    monkeypatch.setattr(errors, "CALL_TIMEOUT", 0.3)
    fake.operations_take = 1000
    error = await failure(cloud.create(order(fake.small)))
    assert type(error) is CloudError and "not finished" in str(error)


async def test_a_reply_that_is_not_a_listing_is_never_taken_for_an_empty_one(fake, cloud):
    deep = ["[" * 100_000, "<a>" * 50_000 + "</a>" * 50_000]
    laughs = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(12))
    bomb = f'<!DOCTYPE a [<!ENTITY e0 "ha">{laughs}]><a>&e12;</a>'
    shapes = ["", "{}", "[]", "null", "<html>Log in</html>", "<DescribeInstancesResponse/>"]
    odd = {"kind": "compute#instanceList", "items": [7], "value": [None]}

    for body, status in itertools.product([*shapes, *deep, bomb, odd], (200, 400)):
        fake.upon("list", Answer(status, body))
        await failure(cloud.list())

    fake.upon(
        "list", *[Answer(200, '{"value": []}', {"Content-Length": 99, "Connection": "close"})] * 3
    )
    assert "no answer" in str(await failure(cloud.list()))


async def test_a_reply_past_the_limit_is_refused(fake, cloud, monkeypatch):
    monkeypatch.setattr(wire, "MAX_REPLY", 2**20)
    fake.upon("list", *[Answer(200, " " * 2**21)] * wire.ATTEMPTS)
    assert "larger than 1MiB" in str(await failure(cloud.list()))


async def test_pages_that_go_round_in_a_circle_are_refused(fake, cloud):
    fake.page_size = 0
    await cloud.create(order(fake.small))
    assert "pages repeat" in str(await failure(cloud.list()))


@only("ec2", "gce")
class TestSeveralSubnetsOrZones:
    @pytest.fixture
    def locations(self, fake):
        return (
            ["subnet-a", "subnet-b"] if fake.driver == "ec2" else ["us-central1-a", "us-central1-b"]
        )

    @pytest.fixture
    def cloud(self, connect, locations):
        return connect(DriverParameters={"SubnetID": locations, "Zone": locations})

    async def test_the_next_is_tried_and_then_kept_to(self, fake, cloud, locations):
        fake.sold_out.add((fake.small, locations[0]))

        vms = [await cloud.create(order(fake.small)) for _ in range(2)]

        assert [fake.vms[vm.id].location for vm in vms] == [locations[1]] * 2
        assert fake.count("create") == 3
        assert len(await cloud.list()) == 2

    async def test_each_is_tried_once_before_there_is_no_capacity(self, fake, cloud):
        fake.sold_out.add(fake.small)
        assert type(await failure(cloud.create(order(fake.small)))) is NoCapacity
        assert fake.count("create") == 2

    async def test_a_quota_holds_for_all(self, fake, cloud):
        fake.quota = 0
        assert type(await failure(cloud.create(order(fake.small)))) is QuotaExceeded
        assert fake.count("create") == 1

    async def test_an_order_in_doubt_goes_nowhere_else(self, fake, cloud, locations):
        wanted = order(fake.small)
        fake.upon("create", *[LOSE_REPLY] * wire.ATTEMPTS)
        await failure(cloud.create(wanted))
        fake.sold_out.add((fake.large, locations[0]))
        await cloud.create(order(fake.large))

        await cloud.create(wanted)

        assert [vm.location for vm in fake.vms.values() if vm.type == fake.small] == [locations[0]]
