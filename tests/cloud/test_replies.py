"""Whatever a cloud says, a driver either understands it or raises CloudError."""

import io
import json
from contextlib import suppress
from xml.etree.ElementTree import Element, SubElement

import pytest
import requests
from hypothesis import given
from hypothesis import strategies as st

from dispatch.cloud.azure.api import AzureDialect
from dispatch.cloud.azure.resources import Disk, Machine, MachineStatus, Nic
from dispatch.cloud.ec2.api import Ec2Dialect
from dispatch.cloud.ec2.instances import Instance as Ec2Instance
from dispatch.cloud.gce.api import GceDialect
from dispatch.cloud.gce.instances import Instance as GceInstance
from dispatch.cloud.remote.errors import MAX_MESSAGE
from dispatch.cloud.remote.replies import read
from dispatch.cloud.remote.wire import Reply
from dispatch.config.driver_parameters import DriverParameters
from dispatch.model.cloud import CloudError

TIMES = st.sampled_from(["2025-01-02T03:04:05Z", "2025-01-02", "0001-01-01T00:00:00+23:59", "1e99"])
WORDS = st.text(max_size=8) | TIMES
JUNK = st.none() | st.integers() | WORDS | st.just([]) | st.just({})


def shaped(template):
    """JSON like `template`, in which any part may be junk."""
    if isinstance(template, dict):
        return JUNK | st.fixed_dictionaries({key: shaped(v) for key, v in template.items()})
    return JUNK | st.lists(shaped(template[0]), max_size=2) if isinstance(template, list) else WORDS


def reply(body, status=200, retry_after=""):
    response = requests.Response()
    response.status_code, response.headers["Retry-After"] = status, retry_after
    response.raw = io.BytesIO(body if isinstance(body, bytes) else json.dumps(body).encode())
    return Reply(response, None)


@pytest.mark.parametrize("dialect", [Ec2Dialect, AzureDialect, GceDialect])
@given(
    body=st.binary(max_size=20)
    | WORDS.map(lambda text: f'<?xml version="1.0" encoding="{text}"?><a/>'.encode())
    | shaped({"error": {"code": "", "message": "", "errors": [{"reason": ""}]}}),
    status=st.integers(300, 599),
    retry_after=WORDS | st.sampled_from(["9" * 5000, "Fri, 31 Dec 99999999999 23:59:59 GMT"]),
)
def test_any_refusal_can_be_shown(dialect, body, status, retry_after):
    refusal = dialect(DriverParameters()).refusal(reply(body, status, retry_after))
    words = str(refusal.as_error())
    assert words.isprintable() and len(words) <= MAX_MESSAGE
    assert 0 <= (refusal.retry_after or 0) <= 3600


@given(times=TIMES, state=WORDS, tag=WORDS)
def test_ec2_instances(times, state, tag):
    item = Element("item")
    for name, text in {"instanceId": "i-1", "instanceType": "t", "launchTime": times}.items():
        SubElement(item, name).text = text
    SubElement(SubElement(item, "instanceState"), "name").text = state
    SubElement(SubElement(SubElement(item, "tagSet"), "item"), "key").text = tag
    with suppress(CloudError):
        vm = Ec2Instance.from_xml(item, public=False).vm
        assert vm.created_at.tzinfo and vm.tags == {tag: ""}


@given(
    metadata=shaped({"items": [{"key": "", "value": ""}]})
    | JUNK.map(lambda tags: {"items": [{"key": "dispatch-tags", "value": json.dumps(tags)}]}),
    interfaces=shaped([{"networkIP": "", "accessConfigs": [{"natIP": ""}]}]),
)
def test_gce_instances(metadata, interfaces):
    named = dict.fromkeys(["name", "zone", "machineType", "status"], "x")
    with suppress(CloudError):
        body = {**named, "metadata": metadata, "networkInterfaces": interfaces}
        vm = read(GceInstance, reply(body)).as_vm(True, {"set": "ours"})
        assert isinstance(vm.address, str) and vm.tags == {"set": "ours"}


@given(
    tags=shaped({"created-at": ""}),
    properties=shaped(
        {
            "timeCreated": "",
            "ipConfigurations": [{"properties": {"privateIPAddress": ""}}],
            "instanceView": {"statuses": [{"code": ""}]},
        }
    ),
)
def test_azure_resources(tags, properties):
    body = {"id": "a", "name": "a", "tags": tags, "properties": properties}
    for shape in (Machine, Nic, Disk):
        with suppress(CloudError):
            created_at = read(shape, reply(body)).created_at
            assert created_at is None or created_at.tzinfo
    with suppress(CloudError):
        assert not read(MachineStatus, reply(body)).is_off
