"""Each cloud's page of the manual holds what it says."""

import json
import re
import subprocess
from pathlib import Path
from random import Random

import pytest

from dispatch.cloud.azure import AzureCloud
from dispatch.cloud.drivers import make_cloud
from dispatch.cloud.ec2 import Ec2Cloud
from dispatch.cloud.gce import GceCloud
from dispatch.cloud.orders import Tagging
from dispatch.config.driver_parameters import DriverParameters
from dispatch.config.load import parse_settings
from dispatch.config.servable import check_servable
from tests.cloud.conftest import FAKES, only
from tests.cloud.orders import PUBLIC_KEY, SET_ID, order
from tests.support.settings import config_text


def page(driver):
    return (Path(__file__).parents[2] / f"docs/{driver}.md").read_text()


def blocks(driver, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page(driver), re.DOTALL | re.MULTILINE)


@pytest.mark.usefixtures("short_pauses")
async def test_every_type_of_the_config_can_be_ordered(fake):
    (config,) = blocks(fake.driver, "yaml")
    account = {"CloudVMs": {"DriverParameters": fake.cloud_vms()["DriverParameters"]}}
    settings = parse_settings(config, config_text("local", Containers=account))
    check_servable(settings)
    assert not settings.warnings
    fake.images = {settings.containers.cloud_vms.image_id}
    cloud = make_cloud(settings, SET_ID)

    for instance_type in settings.instance_types.values():
        vm = await cloud.create(
            Tagging(settings, SET_ID).order(instance_type, PUBLIC_KEY, Random(instance_type.name))
        )
        assert fake.vms[vm.id].root_gib > instance_type.scratch / 2**30
    await cloud.close()

    for script in (fake.vms[vm.id].user_data, *blocks(fake.driver, "sh")):
        subprocess.run(["sh", "-n"], input=script, text=True, check=True)


def test_every_key_is_on_some_page():
    pages = "".join(map(page, FAKES))
    keys = [field.alias for field in DriverParameters.model_fields.values()]
    assert [key for key in keys if f"`{key}`" not in pages] == []


@pytest.mark.parametrize("name", ["arvados", "promises"])
def test_the_lags_are_the_drivers(name):
    minutes = [cloud.listing_lag / 60 for cloud in (Ec2Cloud, AzureCloud, GceCloud)]
    assert "{:g} minutes on EC2, {:g} on Azure, {:g} on GCE".format(*minutes) in page(name)


@only("ec2")
async def test_the_policy_allows_just_what_the_driver_does(fake, cloud):
    vm = await cloud.create(order(fake.small, preemptible=True))
    await cloud.list()
    await cloud.count_strangers()
    await cloud.set_tags(vm.id, {"Note": "x"})
    await cloud.destroy(vm.id)
    await cloud.sweep()

    (policy,) = map(json.loads, blocks("ec2", "json"))
    allowed = {action for statement in policy["Statement"] for action in statement["Action"]}
    used = {f"ec2:{call.form['Action']}" for call in fake.calls}
    assert used == {action for action in allowed if action.startswith("ec2:")}
