"""The arithmetic of claims, and the index of instances."""

from random import Random

from hypothesis import given
from hypothesis import strategies as st

from dispatch.model.resources import Claim, Gpus, InstanceType, Port, Resources
from dispatch.placement.capacity import Capacity, Shape, share
from dispatch.placement.fleet import Availability, Fleet, InstanceView

SSH = Port(22)
TYPE = InstanceType("t", "t", 8, 100, 1.0, included_scratch=100, gpus=Gpus("cuda", count=4))
EMPTY = Capacity(TYPE.resources._replace(slots=20), frozenset({SSH}))

ports = st.frozensets(st.sampled_from([SSH, Port(80), Port(80, "udp"), Port(81)]), max_size=2)
needs = st.builds(
    Resources,
    millicores=st.sampled_from([0, 250, 1000, 3000, 9000]),
    ram=st.integers(1, 60),
    scratch=st.integers(0, 60),
    gpus=st.integers(0, 3),
    slots=st.just(1),
)
shapes = st.builds(Shape, needs=needs, ports=ports)


def capacity_beside(claims):
    return EMPTY.without(claims, slots=len(claims))


def claims_of(arrivals):
    claims = []
    for shape in arrivals:
        if capacity_beside(claims).holds(shape):
            claims.append(shape.claim(tuple(range(shape.needs.gpus))))
    return claims


@given(st.lists(shapes, max_size=30))
def test_nothing_is_over_committed_or_has_two_holders(arrivals):
    claims = claims_of(arrivals)
    taken = [SSH, *(port for claim in claims for port in claim.ports)]
    shared = 1000 * any(claim.shares_cpu for claim in claims)

    assert sum(claim.millicores for claim in claims) + shared <= 8000
    assert sum(claim.ram for claim in claims) <= 100
    assert sum(claim.scratch for claim in claims) <= 100
    assert sum(len(claim.gpus) for claim in claims) <= 4
    assert len(claims) <= 20
    assert len(taken) == len(set(taken))
    assert sum(share(claim, TYPE) for claim in claims) <= 1 + 1e-9


@given(st.lists(shapes, max_size=5), shapes)
def test_holds_counts_exactly_those_that_can_be_claimed_one_by_one(arrivals, shape):
    before, after = claims_of(arrivals), claims_of([*arrivals, *[shape] * 30])
    count = len(after) - len(before)

    assert capacity_beside(before).holds(shape) == count
    assert not count or capacity_beside(before).after(shape, count) == capacity_beside(after)


def test_containers_that_ask_for_no_cpu_share_one():
    assert EMPTY.without([Claim(shares_cpu=True)] * 5).free.millicores == 7000


def test_the_index_finds_what_looking_at_every_instance_would():
    rng, fleet = Random(0), Fleet()

    def amounts():
        return Resources(rng.randrange(4), rng.randrange(40), rng.randrange(40), rng.randrange(2))

    for _ in range(1000):
        instance_type = InstanceType(rng.choice("abc"), "", 1, 1, 1.0)
        availability = rng.choice([Availability.READY, Availability.CLOSED])
        capacity = Capacity(amounts())
        fleet.put(InstanceView(rng.randrange(50), instance_type, availability, EMPTY, capacity))
        fleet.remove(rng.randrange(200))
        wanted = amounts()

        assert set(fleet.with_room(Availability.READY, "ab", wanted)) == {
            view
            for view in fleet.views.values()
            if view.availability is Availability.READY and view.type.name in "ab"
            if view.capacity.free.covers(wanted)
        }
