"""A service on the config that `dispatch init` writes for a fake account."""

import subprocess

from tests.support.service import DISPATCH, Service

SSH_FROM = "203.0.113.7/32"


def initialized_service(fake, directory, **sections):
    """Not yet started. The environment must hold `fake.login()`.

    The config is not edited. A second file holds `sections`, and what is particular to a test:
    ports, tokens and the state directory.
    """
    service = Service(directory)
    written = directory / "dispatch.yml"
    place = ["--cloud", fake.driver, "--region", fake.region, "--endpoint", fake.url]
    options = ["--ssh-from", SSH_FROM, "--yes", "--config", written]
    subprocess.run([*DISPATCH, "init", *place, *options], check=True)

    service.config_options = ["--config", written, *service.config_options]
    service.sections["Containers"] = {"CloudVMs": {"SSHPort": fake.ssh_port}}
    service.configure(cluster_id="local", **sections)
    return service
