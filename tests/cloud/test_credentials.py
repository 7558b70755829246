"""Where each driver finds its credentials, and how it renews them."""

import hashlib
import json
import os
import shutil
import socket

import pytest
from botocore.credentials import Credentials
from google.auth.compute_engine import _metadata as google_metadata

from dispatch.model.cloud import BadCredentials
from tests.cloud.conftest import only
from tests.support.fake_ec2 import REGION

BLANK = {
    "DriverParameters": dict.fromkeys(
        [
            "AccessKeyID",
            "SecretAccessKey",
            "ClientID",
            "ClientSecret",
            "TenantID",
            "CredentialsFile",
        ],
        "",
    )
}


@pytest.fixture(autouse=True)
def bare_machine(fake, monkeypatch, tmp_path):
    """No credentials anywhere, no gcloud, and no way to look up any host but the fake's."""
    for name in os.environ:
        if name.startswith(("AWS_", "AZURE_", "GOOGLE_", "GCE_", "CLOUDSDK_", "BOTO_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AZURE_POD_IDENTITY_AUTHORITY_HOST", "disabled")
    monkeypatch.setattr(google_metadata, "_NO_GCE_CHECK", True)
    look_up = socket.getaddrinfo

    def only_the_fake(host, port, *arguments):
        if f"http://{host}:{port}" != fake.url:
            fake.violations.append(f"an attempt to reach {host}")
            raise socket.gaierror
        return look_up(host, port, *arguments)

    monkeypatch.setattr(socket, "getaddrinfo", only_the_fake)


@pytest.fixture
def on_a_cloud_vm(fake, monkeypatch):
    """The fake stands in for the metadata service too."""
    host = fake.url.removeprefix("http://")
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", fake.url)
    monkeypatch.setenv("AZURE_POD_IDENTITY_AUTHORITY_HOST", fake.url)
    monkeypatch.setenv("GCE_METADATA_IP", host)
    monkeypatch.setattr(google_metadata, "_GCE_METADATA_HOST", host)  # read once, on import
    monkeypatch.setattr(google_metadata, "_NO_GCE_CHECK", False)
    monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")


async def test_with_none_anywhere_the_cloud_is_not_asked(fake, connect):
    with pytest.raises(BadCredentials, match=r"AccessKeyID is blank|no ClientSecret|not found"):
        await connect(**BLANK).list()
    assert not fake.calls


async def test_the_usual_variables_are_read(fake, connect, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "AKIAFAKE")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "the-secret-key")
    monkeypatch.setenv("AZURE_TENANT_ID", "a-tenant")
    monkeypatch.setenv("AZURE_CLIENT_ID", "a-client")
    monkeypatch.setenv("AZURE_CLIENT_SECRET", "the-secret-key")
    if fake.driver == "gce":
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(fake.key_file()))

    assert await connect(**BLANK).list() == []


async def test_a_machines_own_identity_is_used_until_it_is_about_to_expire(
    fake, connect, on_a_cloud_vm
):
    cloud = connect(**BLANK)
    fake.token_lifetime = 60
    await cloud.list()
    fake.token_lifetime = 3600
    about_to_expire = set(fake.tokens)

    for _ in range(3):
        await cloud.list()

    (renewed,) = fake.tokens - about_to_expire
    assert renewed in str(fake.calls[-1].headers)
    assert not any(renewed in str(call.query) for call in fake.calls)


@only("azure", "gce")
async def test_a_revoked_token_is_replaced(fake, cloud):
    await cloud.list()
    fake.tokens.clear()

    with pytest.raises(BadCredentials):
        await cloud.list()

    assert await cloud.list() == []


@only("ec2", "azure")
async def test_region_and_subscription_may_come_from_variables(fake, connect, monkeypatch):
    monkeypatch.setenv("AWS_REGION", "mx-central-1")
    monkeypatch.setenv("AZURE_SUBSCRIPTION_ID", "a-subscription")
    assert await connect(DriverParameters={"Region": "", "SubscriptionID": ""}).list() == []


@only("ec2")
async def test_a_fixed_credentials_file_is_read_again(fake, connect, tmp_path):
    cloud = connect(**BLANK)
    file = tmp_path / ".aws/credentials"
    file.parent.mkdir()
    profile = "[default]\naws_access_key_id=AKIAFAKE\naws_secret_access_key={}\n"

    for damaged in ("no section", profile.format("wrong")):
        file.write_text(damaged)
        with pytest.raises(BadCredentials):
            await cloud.list()
    file.write_text(profile.format("the-secret-key"))

    assert await cloud.list() == []


@only("ec2")
async def test_aws_login_and_its_profiles_region_are_used(fake, connect, monkeypatch, tmp_path):
    user = "arn:aws:iam::111122223333:user/me"
    cache = tmp_path / ".aws/login/cache"
    cache.mkdir(parents=True)
    (tmp_path / ".aws/config").write_text(f"[profile lab]\nlogin_session={user}\nregion={REGION}\n")
    fake.keys["ASIALOGIN"] = Credentials("ASIALOGIN", "temporary", "a-session")
    keys = {"accessKeyId": "ASIALOGIN", "secretAccessKey": "temporary", "sessionToken": "a-session"}
    keys |= {"accountId": "111122223333", "expiresAt": "2999-01-01T00:00:00Z"}
    login = {"accessToken": keys, **dict.fromkeys(["refreshToken", "dpopKey", "clientId"], "x")}
    (cache / f"{hashlib.sha256(user.encode()).hexdigest()}.json").write_text(json.dumps(login))
    monkeypatch.setenv("AWS_PROFILE", "lab")

    assert await connect(DriverParameters=BLANK["DriverParameters"] | {"Region": ""}).list() == []


def install_az(directory, script):
    (directory / "az").write_text(f"#!/bin/sh\n{script}\n")
    (directory / "az").chmod(0o755)


@only("azure")
async def test_az_login_is_used_once_and_before_the_metadata_address(
    fake, connect, on_a_cloud_vm, tmp_path
):
    grant = json.dumps({"accessToken": fake.grant(), "expires_on": 2**32})
    install_az(tmp_path, f"""echo "$*" >>{tmp_path}/asked; echo '{grant}'""")
    cloud = connect(**BLANK)

    assert [await cloud.list() for _ in range(2)] == [[], []]

    (asked,) = (tmp_path / "asked").read_text().splitlines()
    assert asked.endswith("--resource https://management.azure.com")
    assert not fake.count("login")


@only("azure")
async def test_an_az_that_is_logged_out_is_named_or_passed_over(fake, connect, tmp_path, request):
    install_az(tmp_path, """echo "ERROR: Please run 'az login' to setup account." >&2; exit 1""")
    with pytest.raises(BadCredentials, match="az login"):
        await connect(**BLANK).list()

    request.getfixturevalue("on_a_cloud_vm")
    assert await connect(**BLANK).list() == []


@only("azure")
async def test_a_federated_token_stands_in_for_a_secret(fake, connect, monkeypatch, tmp_path):
    (tmp_path / "token").write_text("the-secret-key\n")
    monkeypatch.setenv("AZURE_FEDERATED_TOKEN_FILE", str(tmp_path / "token"))

    assert await connect(DriverParameters={"ClientSecret": ""}).list() == []
    assert "client_assertion" in fake.calls[-2].form


@only("azure")
async def test_a_client_id_alone_picks_a_managed_identity(fake, connect, on_a_cloud_vm):
    await connect(DriverParameters={"ClientSecret": ""}).list()
    assert fake.calls[0].query["client_id"] == "a-client"


@only("gce")
async def test_gclouds_default_file_is_read(fake, connect, tmp_path):
    (tmp_path / ".config/gcloud").mkdir(parents=True)
    shutil.copy(fake.key_file(), tmp_path / ".config/gcloud/application_default_credentials.json")
    assert await connect(**BLANK).list() == []


@only("gce")
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_a_key_file_saved_on_windows_is_read(fake, connect, encoding):
    file = fake.key_file()
    file.write_text(file.read_text() + "\r\n", encoding)
    assert await connect().list() == []


@only("gce")
@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: "[]",
        lambda text: "{}",
        lambda text: text[:900],
        lambda text: text.replace("MII", "MI!", 1),
        lambda text: text.replace('"private_key": "', '"private_key": 7, "x": "'),
    ],
)
async def test_a_damaged_key_file_is_named_but_not_quoted(fake, connect, damage):
    file = fake.key_file()
    key = file.read_text()
    file.write_text(damage(key))

    with pytest.raises(BadCredentials, match=str(file)) as raised:
        await connect().list()

    assert key[500:520] not in str(raised.value)
