"""Orders and drivers for the tests of clouds."""

import secrets
from dataclasses import replace

import asyncssh

from dispatch.cloud.drivers import make_cloud
from dispatch.model.cloud import Order, Power
from dispatch.model.resources import InstanceType
from tests.support.settings import make_settings

SET_ID = "0123456789abcdef0123456789abcdef"
OTHER_SET_ID = "fedcba9876543210fedcba9876543210"
PUBLIC_KEY = asyncssh.generate_private_key("ssh-ed25519").export_public_key().decode().strip()
GIB = 2**30


def order(provider_type, set_id=SET_ID, tags=(), **changes_to_type):
    instance_type = replace(
        InstanceType("small", provider_type, 2, 8 * GIB, 0.1), **changes_to_type
    )
    secret = secrets.token_hex(20)
    ours = {
        "ArvadosInstanceSetID": set_id,
        "ArvadosInstanceType": instance_type.name,
        "ArvadosIdleBehavior": "run",
        "ArvadosInstanceSecret": secret,
    }
    script = f"#!/bin/sh\n: {secret} 'é & <ü> + %20'\n"
    return Order(secrets.token_hex(16), instance_type, ours | dict(tags), script, PUBLIC_KEY)


def driver(cloud_vms, set_id=SET_ID, **sections):
    return make_cloud(make_settings(Containers={"CloudVMs": cloud_vms}, **sections), set_id)


async def billed(cloud):
    return {vm.id: vm for vm in await cloud.list() if vm.power is not Power.TERMINATED}
