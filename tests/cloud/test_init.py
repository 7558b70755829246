"""dispatch init, on a new account of each cloud."""

import os
import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from dispatch.cli.main import main
from dispatch.config.load import load_settings
from dispatch.config.servable import check_servable
from tests.cloud.conftest import ACCOUNTS, only
from tests.cloud.orders import GIB
from tests.support.fake_cloud import LOSE_REPLY
from tests.support.fake_ec2 import error

FILE = Path("dispatch.yml")
HOME, OFFICE = "203.0.113.7/32", "198.51.100.0/24"
WITHIN_NEW_QUOTAS = {
    "ec2": "c6a.large c6a.xlarge m6i.large m6i.xlarge r6i.large r6i.xlarge",
    "azure": "Standard_D2s_v5 Standard_D4s_v5 Standard_E2s_v5 Standard_E4s_v5 Standard_F2s_v2 "
    "Standard_F4s_v2",
    "gce": "e2-highmem-2 e2-highmem-4 e2-standard-2 e2-standard-4",
}


@pytest.fixture(params=ACCOUNTS)
def fake(request, monkeypatch, tmp_path, short_pauses):
    monkeypatch.chdir(tmp_path)
    with ACCOUNTS[request.param]() as fake:
        for name, value in fake.login().items():
            monkeypatch.setenv(name, value)
        yield fake


def run(*arguments, status=0, input=None):
    result = CliRunner().invoke(main, ["init", *arguments], input=input, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def init(fake, *arguments, **options):
    place = ["--cloud", fake.driver, "--region", fake.region, "--endpoint", fake.url]
    return run(*place, *arguments, **options)


def types(spot=False):
    settings = load_settings([FILE])
    check_servable(settings)
    assert not settings.warnings
    return {
        it.provider_type: it for it in settings.instance_types.values() if it.preemptible == spot
    }


def test_the_menu_has_the_cheapest_fit_type_of_each_shape_that_the_quotas_allow(fake):
    said = init(fake, "--yes")

    assert sorted(types()) == WITHIN_NEW_QUOTAS[fake.driver].split()
    for name, it in types().items():
        assert (it.vcpus, it.price) == (fake.vcpus(name), fake.price(name))
        assert it.ram / it.vcpus / GIB in (2, 4, 8) and it.scratch
        assert re.search(f"^{name} +{it.vcpus} ", said.stdout, re.MULTILINE)
    assert re.search(r"left out \d+ types, for the quota .*, which is \d", said.stderr)
    assert load_settings([FILE]).dispatch.max_price_per_hour == 5
    assert not any(secret in FILE.read_text() for secret in ("the-secret-key", "PRIVATE KEY"))


@only("azure", "gce")
def test_spot_types_have_the_spot_price(fake):
    init(fake, "--yes")
    prices = {name: it.price for name, it in types(spot=True).items()}
    assert prices and prices == pytest.approx({name: fake.price(name) * 0.2 for name in prices})
    assert fake.driver == "gce" or sorted(prices) == ["Standard_D2as_v5", "Standard_E2s_v5"]


@only("ec2")
def test_on_ec2_spot_types_bid_the_on_demand_price(fake):
    init(fake, "--yes")
    assert types(spot=True)["m6i.large"].price == fake.price("m6i.large") == 0.092
    assert re.search(r"m6i.large.preemptible: .* It costs 0.0368 now", FILE.read_text())


def test_gpu_types_come_on_request_with_their_own_image_once_the_quota_allows(fake):
    assert "no GPU type can be had" in init(fake, "--yes", "--gpus").stderr
    fake.raise_quotas()
    run("--refresh")
    assert not any(it.gpus.count for it in types().values())

    run("--refresh", "--gpus")
    run("--refresh")

    with_gpus = [it for it in types().values() if it.gpus.count]
    assert with_gpus
    for it in with_gpus:
        assert it.price == fake.price(it.provider_type)
        assert (it.gpus.stack, it.gpus.hardware_target, it.gpus.vram / GIB) in [
            ("cuda", "7.5", 16),
            ("cuda", "8.9", 24),
        ]
        assert it.image not in ("", fake.image)


def test_no_type_costs_more_than_the_cap(fake):
    fake.raise_quotas()
    assert "for the price cap of $0.25" in init(fake, "--yes", "--max-price", "$0.25").stderr
    assert 0.15 < max(it.price for it in types().values()) <= 0.25


def test_an_account_that_can_have_nothing_is_left_alone(fake):
    said = init(fake, "--yes", "--max-price", "0.0001", status=1).stderr
    assert "every type is ruled out, by" in said and "the price cap" in said
    assert not fake.created and not FILE.exists()


def test_quotas_that_cannot_be_read_rule_nothing_out(fake):
    fake.limits = None
    assert "cannot read the quotas" in init(fake, "--yes").stderr
    assert max(it.vcpus for it in types().values()) >= 16


@pytest.mark.parametrize("answer", ["n\n", "\n", ""])
def test_nothing_is_created_or_written_without_a_yes(fake, answer):
    said = init(fake, "--ssh-from", HOME, input=answer, status=1).stderr
    assert f"  - a rule that admits SSH from {HOME}" in said
    assert not fake.created and not FILE.exists()


def test_what_is_shown_is_created_once(fake):
    fake.has_network = False
    sources = ["--ssh-from", "203.0.113.7", "--ssh-from", HOME, "--ssh-from", OFFICE]

    shown = re.findall("^  - ", init(fake, *sources, input="y\n").stderr, re.MULTILINE)

    assert len(shown) == len(fake.created) and fake.created.count("rule") == 2
    assert "network" in fake.created
    assert "This will create" not in init(fake, *sources, "--config", "again.yml").stderr
    assert Path("again.yml").read_text() == FILE.read_text()


def test_a_missing_rule_is_pointed_out_and_can_be_added_later(fake):
    assert "--refresh --ssh-from" in init(fake, "--yes").stderr
    for source in (HOME, OFFICE):
        assert "no firewall rule" not in run("--refresh", "--yes", "--ssh-from", source).stderr
    assert fake.created.count("rule") == 2


@only("ec2")
def test_a_rule_waits_for_its_new_group_and_survives_a_lost_reply(fake):
    fake.upon("AuthorizeSecurityGroupIngress", error(400, "InvalidGroup.NotFound"), LOSE_REPLY)
    init(fake, "--yes", "--ssh-from", HOME)
    assert fake.created == ["security group", "rule"]


@pytest.mark.parametrize(("start", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_refresh_rewrites_the_menu_and_keeps_all_else(fake, start, newline):
    init(fake, "--yes")
    kept, *others = types()
    text = FILE.read_text().replace("MaxInstances: 32", "MaxInstances: 3  # é, and \\1")
    text = (
        re.sub(f"      {kept}: .*\n", "", text)
        + f"      {kept}: {{VCPUs: 1, RAM: 1GB, Price: 9}}\n"
    )
    before = (start + text.replace("\n", newline)).encode()
    FILE.unlink()
    FILE.symlink_to("real.yml")
    FILE.write_bytes(before)
    FILE.chmod(0o640)
    fake.price_factor = 2

    run("--refresh")

    assert {n: it.price for n, it in types().items()} == {kept: 9} | {
        n: fake.price(n) for n in others
    }
    outside = re.compile(rb"# BEGIN.*# END", re.DOTALL)
    assert outside.split(FILE.read_bytes()) == outside.split(before)
    assert FILE.read_bytes().count(b"\r\n") in (0, FILE.read_bytes().count(b"\n"))
    assert FILE.is_symlink() and FILE.stat().st_mode & 0o777 == 0o640
    assert sorted(os.listdir()) == ["dispatch.yml", "real.yml"]  # noqa: PTH208


@only("gce")
def test_a_refresh_that_would_break_the_config_changes_nothing(fake):
    init(fake, "--yes")
    daemon = "      Daemons: {logs: {Image: logs, InstanceTypes: [e2-standard-4]}}\n"
    FILE.write_text(FILE.read_text().replace("    Dispatch:\n", f"    Dispatch:\n{daemon}"))
    run("--refresh")
    before = FILE.read_text()
    fake.limits["CPUS"] = 2

    assert "Daemons.logs.InstanceTypes" in run("--refresh", status=2).stderr
    assert FILE.read_text() == before


def test_a_wrong_login_is_told_in_one_line(fake, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    monkeypatch.setenv("AZURE_CLIENT_SECRET", "wrong")
    if fake.driver == "gce":
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(fake.key_file("stranger")))
    last_line = init(fake, status=1).stderr.splitlines()[-1]
    assert re.match("Error: (AuthFailure|cannot log in)", last_line)


@only("azure", "gce")
def test_an_unknown_region_is_named(fake):
    assert re.search("regions/mars|check its name", init(fake, "--region", "Mars", status=1).stderr)


@only("azure")
def test_one_of_several_subscriptions_must_be_chosen(fake):
    fake.subscriptions.append("another")
    assert re.search("--subscription.*a-subscription.*another", init(fake, status=1).stderr)
    init(fake, "--yes", "--subscription", "a-subscription", "--region", "East US")


@only("ec2")
def test_the_region_may_be_the_aws_profiles(fake, monkeypatch):
    Path("aws").write_text(f"[default]\nregion = {fake.region}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", "aws")
    run("--cloud", "ec2", "--yes", "--endpoint", fake.url)
    assert f"Region: {fake.region}" in FILE.read_text()


@only("gce")
@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--ssh-from", "203.0.113.7/24"], "has host bits set"),
        (["--ssh-from", "::/0"], "expected IPv4"),
        (["--region", "a'b"], "expected a name"),
        (["--max-price", "nan"], "expected dollars"),
        (["--subscription", "s"], "only for azure"),
        (["--config", "taken.yml"], "taken.yml: exists"),
        (["--config", "no/such.yml"], "no/such.yml: cannot be written"),
        (["--refresh"], "takes the account"),
    ],
)
def test_bad_usage_is_refused_before_the_cloud_is_asked(fake, arguments, complaint):
    Path("taken.yml").write_text("mine")
    assert complaint in init(fake, *arguments, status=2).stderr
    assert not fake.calls and Path("taken.yml").read_text() == "mine"


def test_only_a_file_with_a_menu_is_refreshed(tmp_path):
    file = tmp_path / "site.yml"
    assert "cannot be read" in run("--refresh", "--config", str(file), status=2).stderr
    file.write_text("Clusters: {local: {}}")
    assert "no cloud's menu" in run("--refresh", "--config", str(file), status=2).stderr
