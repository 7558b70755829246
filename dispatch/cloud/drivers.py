"""The Cloud that CloudVMs.Driver names. Only that driver's libraries are imported."""

from importlib import import_module

from dispatch.cloud.setup.account import Account
from dispatch.config.driver_parameters import DriverParameters
from dispatch.config.settings import Settings
from dispatch.model.cloud import Cloud

DRIVERS = {
    "azure": ("dispatch.cloud.azure", "AzureCloud"),
    "ec2": ("dispatch.cloud.ec2", "Ec2Cloud"),
    "gce": ("dispatch.cloud.gce", "GceCloud"),
    "loopback": ("dispatch.cloud.loopback.driver", "LoopbackCloud"),
}
ACCOUNTS = {"azure": "AzureAccount", "ec2": "Ec2Account", "gce": "GceAccount"}


def make_cloud(settings: Settings, set_id: str) -> Cloud:
    module, name = DRIVERS[settings.containers.cloud_vms.driver]
    cloud: Cloud = getattr(import_module(module), name)(settings, set_id)
    return cloud


def open_account(driver: str, parameters: DriverParameters) -> Account:
    module = import_module(f"dispatch.cloud.{driver}.account")
    account: Account = getattr(module, ACCOUNTS[driver])(parameters)
    return account
