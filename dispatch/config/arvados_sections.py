"""The sections of an Arvados config.yml that we read, with Arvados's defaults."""

from typing import Annotated, ClassVar, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SecretStr,
    ValidationInfo,
    field_serializer,
    field_validator,
)

from dispatch.config.driver_parameters import DriverParameters
from dispatch.config.fields import Count, Duration, Number, PortNumber, Section, Size, Url, matching
from dispatch.model.resources import Gpus, InstanceType

AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
FileName = Annotated[
    str,
    matching(r"(?!-----).*", "the path of a file, not what is in it"),
    AfterValidator(lambda text: text.removeprefix("file://")),
]
Rate = Annotated[Count, BeforeValidator(lambda rate: 0 if str(rate).startswith("-") else rate)]
LogFormat = Annotated[
    Literal["json", "text"],
    BeforeValidator(lambda name: "text" if name == "plain" else name),
    AnyCase,
]
SshPort = Annotated[PortNumber, BeforeValidator(lambda port: 22 if port in ("", "ssh") else port)]


class Listener(Section):
    others = "Rendezvous"

    listen_url: Url = Field("", alias="ListenURL")


class ControllerService(Section):
    others = "InternalURLs"

    external_url: Url = Field("", alias="ExternalURL")


class DispatchCloudService(Section):
    others = "ExternalURL"

    internal_urls: dict[Annotated[Url, matching(".+", "a URL")], Listener] = Field(
        {}, alias="InternalURLs"
    )


class Services(Section):
    others = None

    controller: ControllerService = ControllerService()
    dispatch_cloud: DispatchCloudService = DispatchCloudService()


class Api(Section):
    others = """
        AsyncPermissionsUpdateInterval DisabledAPIs FreezeProjectRequiresDescription
        FreezeProjectRequiresProperties KeepServiceRequestTimeout LockBeforeUpdate
        LogCreateRequestFraction MaxConcurrentRailsRequests MaxGatewayTunnels MaxIndexDatabaseRead
        MaxItemsPerResponse MaxKeepBlobBuffers MaxQueueTimeForLockRequests MaxQueuedRequests
        MaxRequestAmplification MaxRequestSize MaxTokenLifetime RequestTimeout SendTimeout
        UnfreezeProjectRequiresAdmin VocabularyPath WebsocketClientEventQueue
        WebsocketServerEventQueue
    """

    max_concurrent_requests: Count = 64


class Tls(Section):
    others = "ACME"

    insecure: bool = False
    certificate: FileName = ""
    key: FileName = ""


class SystemLogs(Section):
    others = "MaxRequestLogParamsSize RequestQueueDumpDirectory"

    log_level: Annotated[
        Literal["trace", "debug", "info", "warn", "warning", "error", "fatal", "panic"], AnyCase
    ] = "info"
    format: LogFormat = "json"


class PostgreSql(Section):
    others = "ConnectionPool"
    PLAIN: ClassVar = frozenset({"host", "port", "user", "dbname", "sslmode"})

    connection: dict[str, SecretStr] = Field({})

    @field_validator("connection")
    @classmethod
    def _as_libpq_takes_them(cls, keywords: dict[str, SecretStr]) -> dict[str, SecretStr]:
        return {keyword.lower(): value for keyword, value in keywords.items() if value}

    @field_serializer("connection", when_used="json")
    def _show_the_address(self, keywords: dict[str, SecretStr]) -> dict[str, str]:
        return {
            keyword: value.get_secret_value() if keyword in self.PLAIN else str(value)
            for keyword, value in keywords.items()
        }


class CloudVms(Section):
    others = "Enable"

    driver: Literal["ec2", "azure", "gce", "loopback"] = "ec2"
    driver_parameters: DriverParameters = DriverParameters()
    image_id: str = Field("", alias="ImageID")
    ssh_port: SshPort = Field(22, alias="SSHPort")
    boot_probe_command: str = "systemctl is-system-running"
    instance_init_command: str = ""
    deploy_runner_binary: str = "/proc/self/exe"
    deploy_runner_directory: str = "/tmp/arvados-crunch-run"
    deploy_public_key: bool = True
    resource_tags: dict[str, str] = Field({})
    tag_key_prefix: str = "Arvados"

    max_instances: Count = 64
    max_running_containers_per_instance: Count = 0
    initial_quota_estimate: Count = 0
    supervisor_fraction: Number = 0.5
    max_probes_per_second: Rate = 10
    max_cloud_ops_per_second: Rate = 10
    max_concurrent_instance_create_ops: Count = 1

    poll_interval: Duration = 10.0
    probe_interval: Duration = 10.0
    sync_interval: Duration = 60.0
    timeout_idle: Duration = 60.0
    timeout_booting: Duration = 600.0
    timeout_probe: Duration = 600.0
    timeout_shutdown: Duration = 10.0
    timeout_signal: Duration = 5.0
    timeout_term: Duration = Field(120.0, alias="TimeoutTERM")
    timeout_stale_run_lock: Duration = 5.0

    @field_validator(
        "max_probes_per_second",
        "probe_interval",
        "sync_interval",
        "timeout_idle",
        "timeout_booting",
        "timeout_probe",
        "timeout_shutdown",
        "timeout_signal",
        "timeout_term",
        "timeout_stale_run_lock",
    )
    @classmethod
    def _zero_is_the_default(cls, value: float, info: ValidationInfo) -> float:
        return value or cls.model_fields[str(info.field_name)].get_default()

    @field_validator("poll_interval")
    @classmethod
    def _zero_is_a_second(cls, value: float) -> float:
        """To Arvados 0 means no pause, which against a fast controller is a busy loop."""
        return value or 1.0


class Containers(Section):
    others = """
        AlwaysUsePreemptibleInstances DefaultKeepCacheRAM JobsAPI LSF LocalKeepLogsToContainerLog
        LogReuseDecisions Logging MaxComputeVMs MinRetryPeriod SLURM ShellAccess
        SupportedDockerImageFormats UsePreemptibleInstances
    """

    maximum_price_factor: Number = 1.5
    preemptible_price_factor: Number = 0.0
    reserve_extra_ram: Size = Field(550 * 2**20, alias="ReserveExtraRAM")
    local_keep_blob_buffers_per_vcpu: Count = Field(1, alias="LocalKeepBlobBuffersPerVCPU")
    stale_lock_timeout: Duration = 60.0
    max_dispatch_attempts: Count = 10
    max_retry_attempts: Count = 3
    runtime_engine: Literal["docker", "podman", "process", "singularity"] = "docker"
    crunch_run_command: str = "crunch-run"
    crunch_run_arguments_list: tuple[str, ...] = ()
    dispatch_private_key: SecretStr = SecretStr("")
    cloud_vms: CloudVms = Field(CloudVms(), alias="CloudVMs")


class Gpu(Section):
    stack: Literal["", "cuda", "rocm"] = ""
    driver_version: str = ""
    hardware_target: str = ""
    device_count: Annotated[int, Field(ge=0, le=1024)] = 0
    vram: Size = Field(0, alias="VRAM")


class Cuda(Section):
    """How Arvados described GPUs before it knew of other stacks."""

    driver_version: str = ""
    hardware_capability: str = ""
    device_count: Annotated[int, Field(ge=0, le=1024)] = 0


class TypeEntry(Section):
    provider_type: str = ""
    image_id: str = Field("", alias="ImageID")
    vcpus: Annotated[Count, Field(ge=1)] = Field(alias="VCPUs")
    ram: Size = Field(alias="RAM")
    included_scratch: Size = 0
    added_scratch: Size = 0
    price: Number = 0.0
    preemptible: bool = False
    gpu: Gpu = Field(Gpu(), alias="GPU")
    cuda: Cuda = Field(Cuda(), alias="CUDA")

    def named(self, name: str) -> InstanceType:
        return InstanceType(
            name=name,
            provider_type=self.provider_type or name,
            vcpus=self.vcpus,
            ram=self.ram,
            price=self.price,
            included_scratch=self.included_scratch,
            added_scratch=self.added_scratch,
            preemptible=self.preemptible,
            gpus=self._gpus(),
            image=self.image_id,
        )

    def _gpus(self) -> Gpus:
        gpu, cuda = self.gpu, self.cuda
        if cuda.device_count and not gpu.device_count:
            return Gpus("cuda", cuda.driver_version, cuda.hardware_capability, cuda.device_count)
        return Gpus(gpu.stack, gpu.driver_version, gpu.hardware_target, gpu.device_count, gpu.vram)


def keys_of(instance_type: InstanceType) -> dict[str, object]:
    """The type's fields, under the names that the configuration gives them."""
    return {
        "ProviderType": instance_type.provider_type,
        **({"ImageID": instance_type.image} if instance_type.image else {}),
        "VCPUs": instance_type.vcpus,
        "RAM": instance_type.ram,
        "IncludedScratch": instance_type.included_scratch,
        "AddedScratch": instance_type.added_scratch,
        "Price": instance_type.price,
        "Preemptible": instance_type.preemptible,
        "GPU": {
            "Stack": instance_type.gpus.stack,
            "DriverVersion": instance_type.gpus.driver_version,
            "HardwareTarget": instance_type.gpus.hardware_target,
            "DeviceCount": instance_type.gpus.count,
            "VRAM": instance_type.gpus.vram,
        },
    }
