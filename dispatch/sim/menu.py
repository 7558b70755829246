"""The instance types that `simulate` uses when the configuration has none."""

from importlib.resources import files

from dispatch.config.load import parse_settings
from dispatch.config.settings import Settings

MAX_INSTANCES = ("Containers", "CloudVMs", "MaxInstances")


def names_a_type(settings: Settings) -> bool:
    """Whether the files define types, or refer to those that loopback has by default."""
    section = settings.dispatch
    referred_to = section.warm_instances or any(d.instance_types for d in section.daemons.values())
    return ("InstanceTypes",) in settings.locations.written or bool(referred_to)


def with_menu(settings: Settings) -> Settings:
    """With any number of instances, unless the configuration itself sets a cap."""
    menu = parse_settings(files("dispatch.sim").joinpath("aws-menu.yml").read_text("utf-8"))
    containers = settings.containers
    if MAX_INSTANCES not in settings.locations.written:
        cloud_vms = containers.cloud_vms.model_copy(update={"max_instances": 0})
        containers = containers.model_copy(update={"cloud_vms": cloud_vms})
    return settings.changed(type_entries=menu.type_entries, containers=containers)
