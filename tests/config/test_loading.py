import json
from pathlib import Path

import pytest

from dispatch.config.load import load_settings, parse_settings
from dispatch.config.servable import check_servable
from dispatch.model.resources import Claim, Gpus, InstanceType, Port
from tests.support.settings import config_text, make_settings

ROOT = Path(__file__).parents[2]
ARVADOS = {"Controller": {"ExternalURL": "https://zzzzz.example"}}
SMALL = {"VCPUs": 2, "RAM": "4GiB", "Price": 0.1}

CLUSTER = """
Clusters:
  00123:
    Services:
      Controller: {ExternalURL: "https://c.example", InternalURLs: {"http://c:8003": {}}}
      DispatchLSF: {InternalURLs: {SAMPLE: {}}}
      DispatchCloud:
        InternalURLs:
          SAMPLE: {ListenURL: ""}
          "https://d.example": {ListenURL: "http://127.0.0.1:9006"}
    Workbench: {Theme: [anything, at, all]}
    API: {MaxConcurrentRailsRequests: 8}
    Containers:
      SLURM: {PrioritySpread: 0}
      CloudVMs:
        Enable: false
        SSHPort: "2222"
        TimeoutIdle: 0
        TimeoutTERM: 1h30m
        ResourceTags: {SAMPLE: x, team: no}
        DriverParameters: {SecurityGroupIDs: {SAMPLE: {}, sg-1: {}}, SubnetID: subnet-1}
    InstanceTypes:
      SAMPLE: {VCPUs: 1, RAM: 1GB}
      old: &old
        VCPUs: 4
        RAM: 3.75GiB
        CUDA: {DriverVersion: 11.0, HardwareCapability: 7.5, DeviceCount: 1}
      new:
        <<: *old
        VCPUs: 8
        GPU: {Stack: cuda, DriverVersion: 12.10, HardwareTarget: 9.0, DeviceCount: 2, VRAM: 16 G}
"""


def test_an_arvados_file_loads_unchanged_with_its_text_as_written():
    settings = parse_settings(CLUSTER)
    cloud = settings.containers.cloud_vms
    assert (settings.cluster_id, settings.standalone, settings.warnings) == ("00123", False, ())
    assert (cloud.ssh_port, cloud.timeout_idle, cloud.timeout_term) == (2222, 60, 5400)
    assert cloud.resource_tags == {"team": "no"}
    assert cloud.driver_parameters.security_group_ids == ("sg-1",)
    assert list(settings.services.dispatch_cloud.internal_urls) == ["https://d.example"]
    ram = 3840 * 2**20
    assert list(settings.instance_types.values()) == [
        InstanceType("old", "old", 4, ram, 0, gpus=Gpus("cuda", "11.0", "7.5", 1)),
        InstanceType("new", "new", 8, ram, 0, gpus=Gpus("cuda", "12.10", "9.0", 2, 16 * 10**9)),
    ]


@pytest.mark.parametrize(
    "saved",
    [CLUSTER.encode("utf-8-sig"), CLUSTER.encode("utf-16"), CLUSTER.replace("\n", "\r\n").encode()],
    ids=["bom", "utf-16", "crlf"],
)
def test_a_file_saved_on_windows_means_the_same(tmp_path, saved):
    (path := tmp_path / "config.yml").write_bytes(saved)
    assert load_settings([path]).model_dump() == parse_settings(CLUSTER).model_dump()


@pytest.mark.parametrize(
    ("sections", "expected"),
    [
        ({}, ("loopback", "process", "pack", 0, "root", 8, 6)),
        ({"InstanceTypes": {"a": SMALL}}, ("loopback", "process", "pack", 0, "root", 64, 1)),
        (
            {"Containers": {"CloudVMs": {"Driver": "ec2"}}},
            ("ec2", "docker", "pack", 0, "crunch", 64, 0),
        ),
        ({"Services": ARVADOS}, ("ec2", "docker", "arvados", 550 * 2**20, "crunch", 64, 0)),
        (
            {"Services": ARVADOS, "Dispatch": {"Controller": "builtin"}},
            ("loopback", "process", "pack", 0, "root", 8, 6),
        ),
    ],
)
def test_defaults_follow_the_mode_and_the_cloud(sections, expected):
    settings = make_settings(**sections)
    containers, cloud = settings.containers, settings.containers.cloud_vms
    assert expected == (
        cloud.driver,
        containers.runtime_engine,
        settings.dispatch.policy,
        containers.reserve_extra_ram,
        cloud.driver_parameters.admin_username,
        cloud.max_instances,
        len(settings.instance_types),
    )


@pytest.mark.parametrize(
    ("written", "size"),
    [
        ("1e10", 10**10),
        ("8_000_000_000", 8 * 10**9),
        ("1.5E+3MB", 15 * 10**8),
        ("+4GiB", 4 * 2**30),
        ("0x400", 1024),
        ("1E", 10**18),
        ("2EiB", 2**61),
    ],
)
def test_sizes_may_be_written_as_arvados_reads_them(written, size):
    settings = make_settings(InstanceTypes={"a": {"VCPUs": "1e1", "RAM": written}})
    assert (settings.instance_types["a"].vcpus, settings.instance_types["a"].ram) == (10, size)


@pytest.mark.parametrize("mode", [{}, {"Services": ARVADOS}])
def test_blank_choices_and_negative_rates_mean_what_they_do_to_arvados(mode):
    rates = {"Driver": "ec2", "MaxCloudOpsPerSecond": -1, "MaxProbesPerSecond": -1}
    settings = make_settings(
        SystemLogs={"LogLevel": "", "Format": ""},
        Containers={"RuntimeEngine": "", "CloudVMs": rates},
        **mode,
    )
    cloud_vms, logs = settings.containers.cloud_vms, settings.system_logs
    assert (cloud_vms.max_cloud_ops_per_second, cloud_vms.max_probes_per_second) == (0, 10)
    assert (logs.log_level, logs.format) == ("info", "json")
    assert settings.containers.runtime_engine == "docker"
    assert make_settings(SystemLogs={"Format": "plain"}, **mode).system_logs.format == "text"


def test_with_no_file_it_serves_on_this_machine_only(monkeypatch):
    monkeypatch.delenv("STATE_DIRECTORY", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", "/state")
    settings = load_settings([])
    check_servable(settings)
    assert settings.cluster_id == "local"
    assert list(settings.services.dispatch_cloud.internal_urls) == ["http://127.0.0.1:9006"]
    assert settings.dispatch.state_directory == Path("/state/dispatch")
    monkeypatch.setenv("STATE_DIRECTORY", "/var/lib/dispatch")
    assert load_settings([]).dispatch.state_directory == Path("/var/lib/dispatch")


def test_a_later_file_overrides_key_by_key():
    first = config_text(
        "xxxxx",
        Containers={"MaxRetryAttempts": 7},
        InstanceTypes={"a": SMALL},
        Dispatch={"Patience": "1m", "StopTimeout": "1h", "ReservedPorts": {"TCP": [1, 2]}},
    )
    second = config_text(
        Containers=None,
        InstanceTypes={"a": {"Price": 0.5}},
        Dispatch={"StopTimeout": None, "ReservedPorts": {"TCP": [3]}},
    )
    settings = parse_settings(first, second)
    assert settings.cluster_id == "zzzzz"
    assert settings.containers.max_retry_attempts == 7
    assert settings.instance_types == {"a": InstanceType("a", "a", 2, 4 * 2**30, 0.5)}
    assert (settings.dispatch.patience, settings.dispatch.stop_timeout) == (60, 30)
    assert settings.reserved_ports == {Port(3)}


def test_spot_variants_are_added_but_never_over_a_written_type():
    settings = make_settings(
        Containers={"PreemptiblePriceFactor": 0.5},
        InstanceTypes={"a": SMALL, "b": SMALL, "b.preemptible": SMALL | {"Preemptible": True}},
    )
    spot = {name: it.price for name, it in settings.instance_types.items() if it.preemptible}
    assert spot == {"a.preemptible": 0.05, "b.preemptible": 0.1}
    assert settings.instance_types["a.preemptible"].provider_type == "a"


def test_a_daemon_gets_its_room_its_own_secrets_and_its_types_spot_variants():
    logs = {"Command": ["sleep", 10], "CPU": 0.25, "RAM": "1MiB", "Ports": {"UDP": [22]}}
    [daemon] = make_settings(
        Containers={"PreemptiblePriceFactor": 1},
        Dispatch={
            "Secrets": {"A": "one", "B": "two"},
            "Daemons": {"logs": logs | {"Secrets": ["A"], "InstanceTypes": ["small"]}},
        },
    ).daemons
    assert daemon.command == ("sleep", "10")
    assert daemon.claim == Claim(250, 2**20, ports=frozenset({Port(22, "udp")}))
    assert dict(daemon.secrets) == {"A": "one"}
    assert daemon.instance_types == {"small", "small.preemptible"}


@pytest.mark.parametrize("name", ["config.example.yml", "examples/aws-menu.yml"])
def test_the_examples_can_be_served_as_they_are(name):
    settings = load_settings([ROOT / name])
    check_servable(settings)
    assert (settings.warnings, settings.sources) == ((), (ROOT / name,))
    assert settings.containers.cloud_vms.driver == "loopback"


def test_the_choosers_sample_clusters_load_with_no_keys_or_tokens():
    groups = json.loads((ROOT / "tests/data/type-choice.json").read_text())["groups"]
    loaded = [parse_settings(json.dumps(group["config"])) for group in groups]
    assert [settings.warnings for settings in loaded] == [()] * 10


def test_the_manual_names_every_key():
    def keys(tree):
        for key, value in tree.items():
            if key != "DriverParameters":
                yield from [key, *keys(value if isinstance(value, dict) else {})]

    sample = make_settings(
        InstanceTypes={"small": SMALL}, Dispatch={"Daemons": {"small": {"Image": "x"}}}
    )
    manual = (ROOT / "docs/configuration.md").read_text()
    assert [key for key in keys(sample.model_dump(by_alias=True)) if key not in manual] == []
