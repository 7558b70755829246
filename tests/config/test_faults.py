from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dispatch.config.load import ConfigError, load_settings, parse_settings
from dispatch.config.servable import check_servable
from tests.support.settings import config_text, make_settings

HEAD = "Clusters:\n  zzzzz:\n"
ARVADOS = "Services: {Controller: {ExternalURL: 'https://zzzzz.example'}}"


def cluster(*lines):
    """The first of these is line 3."""
    return HEAD + "".join(f"    {line}\n" for line in lines)


def faults(*texts):
    with pytest.raises(ConfigError) as caught:
        parse_settings(*texts)
    return str(caught.value).splitlines()


def test_every_fault_comes_at_once_with_file_line_and_key():
    first = cluster(
        "InstanceTypes:",
        "  a: {VCPUs: true}",
        "Dispatch:",
        "  Patiense: 1m",
        "  StopTimeout: overridden",
        "  ReservedPorts:",
        "    UDP:",
        "      - 53",
        "      - 70000",
    )
    second = cluster("Dispatch:", "  StopTimeout: 1s", "  Daemons: {d: {Image: x, Secrets: [S]}}")
    assert faults(first, second) == [
        "<text 1>:4: InstanceTypes.a.VCPUs: expected a whole number",
        "<text 1>:4: InstanceTypes.a.RAM: is required",
        "<text 1>:6: Dispatch.Patiense: unknown key; did you mean Patience?",
        "<text 1>:11: Dispatch.ReservedPorts.UDP[1]: expected at most 65535",
        "<text 2>:5: Dispatch.Daemons.d.Secrets[0]: not the name of any of Dispatch.Secrets",
    ]


@pytest.mark.parametrize(
    ("dispatch", "words"),
    [
        ("{policy: pack}", "did you mean Policy?"),
        ("{Policy: fast}", "expected 'pack' or 'arvados'"),
        ("{Patience: 10}", "expected a duration with its unit"),
        ("{Retention: 0}", "above 0"),
        ("{MaxPricePerHour: nan}", "MaxPricePerHour: expected"),
        ("{Patience: 1s, Patience: 2s}", "written twice"),
        ("[]", "expected keys with values"),
        ("{Secrets: {a-b: x}}", "name of an environment variable"),
        ("{Daemons: {../up: {Image: x}}}", "expected a name of up to 63"),
        ("{Daemons: {d: }}", "needs a Command or an Image"),
        ("{Daemons: {d: {Command: sleep 1}}}", "expected a list"),
        ("{Daemons: {d: {Image: x, Mounts: {a: /b}}}}", "expected an absolute path"),
        ("{Daemons: {d: {Image: x, InstanceTypes: [huge]}}}", "huge is not one of"),
        ("{Daemons: {d: {Image: x, InstanceTypes: [small.preemptible]}}}", "is not one of"),
        ("{Daemons: {d: {Image: x, Ports: {TCP: [22]}}}}", "22/tcp is in Dispatch.ReservedPorts"),
        ("{Daemons: {d: &d {Image: x, Ports: {UDP: [1]}}, e: *d}}", "also taken by daemon d"),
        (r'{Daemons: {"\e[2J": {Image: x}}}', r"Daemons.\x1b[2J"),
    ],
)
def test_a_mistake_in_our_section_is_named(dispatch, words):
    [fault] = faults(cluster(f"Dispatch: {dispatch}"))
    assert fault.startswith("<text 1>:3: Dispatch")
    assert words in fault


def test_daemons_that_never_meet_may_share_a_port():
    on = {"Image": "x", "Ports": {"TCP": [80]}}
    daemons = {name: on | {"InstanceTypes": [name]} for name in ("small", "large")}
    assert len(make_settings(Dispatch={"Daemons": daemons}).daemons) == 2


def test_what_arvados_tolerates_is_only_a_warning():
    settings = parse_settings(
        cluster(
            ARVADOS,
            "Containers: {CloudVMs: {maxinstances: 3, Novelty: 1}}",
            "ManagementToken: a",
            "ManagementToken: b",
            "Dispach: {}",
            "Novelty: 1",
            "TLS:{Insecure: true}",
        )
    )
    assert settings.containers.cloud_vms.max_instances == 3
    assert settings.management_token.get_secret_value() == "b"
    assert [str(warning).removeprefix("<text 1>:") for warning in settings.warnings] == [
        "4: Containers.CloudVMs.maxinstances: wrong capitals; did you mean MaxInstances?",
        "4: Containers.CloudVMs.Novelty: unknown key",
        "6: ManagementToken: written twice, which hides line 5",
        "7: Dispach: unknown key; did you mean Dispatch?",
        "9: …: unknown key",
    ]


def test_what_arvados_loads_and_cannot_use_is_left_out_with_a_warning():
    lines = [
        "Containers: {MaximumPriceFactor: -1, CloudVMs: {MaxInstances: -1, TimeoutIdle: -5s}}",
        "InstanceTypes:",
        "  good: {VCPUs: 1, RAM: 1GB, AddedScratch: -1GB}",
        "  empty:",
        "  no-ram: {VCPUs: 1}",
        "  zero-ram: {VCPUs: 1, RAM: 0GiB}",
        "  no-vcpus: {VCPUs: -1, RAM: 1GB}",
        "  odd-gpu: {VCPUs: 1, RAM: 1GB, GPU: {Stack: nvidia}}",
    ]

    settings = parse_settings(cluster(*lines, ARVADOS))

    cloud_vms = settings.containers.cloud_vms
    assert (cloud_vms.max_instances, cloud_vms.timeout_idle) == (0, 60)
    assert {name: it.scratch for name, it in settings.instance_types.items()} == {"good": 0}
    warnings = [str(warning).removeprefix("<text 1>:") for warning in settings.warnings]
    assert "3: Containers.CloudVMs.MaxInstances: is negative, and counts as 0" in warnings
    assert "7: InstanceTypes.no-ram: is left out, since it has no RAM" in warnings
    assert sum("is left out" in warning for warning in warnings) == 5
    assert "MaxInstances: expected at least 0" in "".join(faults(cluster(*lines))), "standalone"


BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(25)
)
MERGES = "a0: &a0 {}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(28)
)
UNREADABLE = {
    "no clusters": ("Containers: {}", "expected 'Clusters:'"),
    "long id": ("Clusters: {production: {}}", "five lower-case letters"),
    "two clusters": ("Clusters: {aaaaa: {}, bbbbb: {}}", "a second cluster"),
    "outdented": (HEAD + "Dispatch: {}", ":3: Dispatch: belongs under Clusters.<id>"),
    "tab": (HEAD + "\tDispatch: {}", "has a tab"),
    "no-break space": (cluster("API: {}", "TLS:\xa0{}", "X: {}"), "line 4 has a no-break"),
    "two documents": (HEAD + "---\n" + HEAD, "another document"),
    "nul": (cluster(r'ManagementToken: "\0"'), "NUL"),
    "large": ("#" * 2**20 + "\n", "1 MiB"),
    "deep": ("- " * 500_000, "32 levels"),
    "deep brackets": ("[" * 500_000, "nest"),
    "cycle": ("a: &a [*a]", "32 levels"),
    "merge cycle": ("a: &a {<<: *a}", "32 levels"),
    "aliases": (BOMB, "100,000"),
    "merges": (MERGES, "100,000"),
    "long aliases": (f"a: &a {'x' * 500_000}\nb: [{'*a, ' * 100}]", "100,000"),
}


@pytest.mark.parametrize(("text", "words"), UNREADABLE.values(), ids=UNREADABLE)
def test_a_file_of_the_wrong_shape_or_past_a_limit_is_refused(text, words):
    [fault] = faults(text)
    assert words in fault


def test_each_file_that_cannot_be_read_is_named(tmp_path):
    (tmp_path / "latin.yml").write_bytes(b"#\n# caf\xe9\n")
    with pytest.raises(ConfigError) as caught:
        load_settings([tmp_path / "gone.yml", tmp_path / "latin.yml"])
    assert "gone.yml: cannot be read: No such file" in str(caught.value)
    assert "latin.yml:2: not UTF-8" in str(caught.value)


def test_a_flood_of_faults_is_cut_short():
    shown = faults(config_text(Dispatch={f"Key{n}": 1 for n in range(1500)}))
    assert shown[100:] == ["and 1,400 more"]


@pytest.mark.parametrize(
    "line",
    [
        'SystemRootToken: "hunter2',
        "SystemRootToken: *hunter2",
        "SystemRootToken: !hunter2",
        "SystemRootToken: hunter2: x",
        "SystemRootToken: [hunter2]",
        "SystemRootToken: hunter2 x",
        "SystemRootToken: file://hunter2",
        "Containers: {DispatchPrivateKey: hunter2}",
        "TLS: {Key: '-----BEGIN hunter2'}",
        "Services: {Controller: {ExternalURL: 'https://me:hunter2@host'}}",
        "Dispatch: {Secrets: {A:hunter2}}",
        "Dispatch: {Secrets: {A=hunter2}}",
        "Dispatch: {Secret:hunter2}",
        "Dispatch: {RegistryAuthFile: abc,hunter2}",
        "Dispatch: {Daemons: {d: {Image: x, Secrets: [hunter2]}}}",
    ],
)
def test_no_fault_shows_a_secret(line):
    with pytest.raises(ConfigError) as caught:
        check_servable(parse_settings(cluster(line)))
    assert "hunter2" not in str(caught.value)


NAMES = """
    Dispatch Daemons Secrets Ports TCP Image Mounts InstanceTypes GPU RAM VCPUs Containers CloudVMs
    Services Controller ExternalURL DispatchCloud InternalURLs StateDirectory PostgreSQL Connection
    SSHPort DriverParameters SubnetID SystemLogs Format SAMPLE << ~nobody0 http://[ 1 -1 1e999 1s
""".split()  # noqa: SIM905
WORDS = st.sampled_from(NAMES)
TREES = st.recursive(
    st.none() | WORDS | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=4),
)
SYNTAX = st.lists(WORDS | st.sampled_from([*"{}[],?|'!-\n", ": ", "&a ", "*a ", "!!set ", "    "]))


@given(
    st.dictionaries(WORDS, TREES).map(lambda tree: config_text(**tree))
    | SYNTAX.map("".join).map(cluster)
)
def test_any_text_gives_settings_or_faults_and_no_other_error(text):
    with suppress(ConfigError):
        assert parse_settings(text).cluster_id == "zzzzz"
