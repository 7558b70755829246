"""What crunch-run reads from its standard input."""

import hmac
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC
from urllib.parse import urlsplit

from dispatch.config.arvados_sections import keys_of
from dispatch.config.settings import Settings
from dispatch.model.cloud import Price
from dispatch.model.host import Launch
from dispatch.model.resources import InstanceType

VISIBLE_DEVICES = {"cuda": "CUDA_VISIBLE_DEVICES", "rocm": "AMD_VISIBLE_DEVICES"}


@dataclass(frozen=True)
class Inputs:
    settings: Settings
    token: str = field(repr=False)
    cluster: object = field(repr=False)  # None: no local keepstore

    def start(self, launch: Launch, instance_type: InstanceType, address: str) -> bytes:
        containers = self.settings.containers
        config = {
            "Env": self._environment(launch, instance_type, address),
            "KeepBuffers": containers.local_keep_blob_buffers_per_vcpu * instance_type.vcpus,
            "EC2SpotCheck": containers.cloud_vms.driver == "ec2" and instance_type.preemptible,
            "Cluster": self.cluster,
        }
        return json.dumps(config).encode()

    def prices(self, history: Sequence[Price]) -> bytes:
        """Every crunch-run on the VM bills these in full, in place of the share that it was told.

        So a VM that may be shared gets an empty list, which also replaces any earlier one.
        """
        alone = self.settings.containers.cloud_vms.max_running_containers_per_instance == 1
        entries = [
            {"StartTime": price.since.astimezone(UTC).isoformat(), "Price": price.per_hour}
            for price in reversed(history)
        ]
        return json.dumps(entries if alone else []).encode()

    def _environment(
        self, launch: Launch, instance_type: InstanceType, address: str
    ) -> dict[str, str]:
        secret = hmac.new(self.token.encode(), launch.attempt.uuid.encode(), "sha256")
        type_record = keys_of(instance_type) | {"Price": launch.price}
        environment = {
            "ARVADOS_API_HOST": urlsplit(self.settings.services.controller.external_url).netloc,
            "ARVADOS_API_TOKEN": self.token,
            "InstanceType": json.dumps(type_record, indent=4) + "\n",
            "GatewayAddress": f"[{address}]:0" if ":" in address else f"{address}:0",
            "GatewayAuthSecret": secret.hexdigest(),
        }
        if self.settings.tls.insecure:
            environment["ARVADOS_API_HOST_INSECURE"] = "1"
        if launch.claim.gpus and (name := VISIBLE_DEVICES.get(instance_type.gpus.stack)):
            environment[name] = ",".join(map(str, launch.claim.gpus))
        return environment
