"""Dispatch.Buckets: which URLs may be used, and how rclone logs in to each."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, NamedTuple, Self

from pydantic import AfterValidator, Field, SecretStr, model_validator

from dispatch.config.errors import Locations
from dispatch.config.fields import Section, Url
from dispatch.config.secrets import Secret
from dispatch.runner.file_names import covers, stays_inside

_KEYS = {
    "s3": ("AccessKeyID", "SecretAccessKey"),
    "gs": ("ServiceAccountKey",),
    "az": ("AccountKey", "SASToken"),
}


def _checked_prefix(url: str) -> str:
    match = re.fullmatch(r"(s3|gs|az)://(.*?)/?", url)
    if url and not (match and (not match[2] or stays_inside(match[2]))):
        raise ValueError("expected a URL such as s3://bucket, gs://bucket/folder or az://container")
    return f"{match[1]}://{match[2]}" if match else ""


BucketUrl = Annotated[str, AfterValidator(_checked_prefix)]  # or blank; it has no final /


class BucketEntry(Section):
    url: BucketUrl = Field(alias="URL", min_length=1)
    endpoint: Url = ""
    region: str = ""
    use_role: bool = False
    access_key_id: SecretStr = Field(SecretStr(""), alias="AccessKeyID")
    secret_access_key: SecretStr = SecretStr("")
    service_account_key: SecretStr = SecretStr("")
    account: str = ""
    account_key: SecretStr = SecretStr("")
    sas_token: SecretStr = Field(SecretStr(""), alias="SASToken")

    @property
    def scheme(self) -> str:
        return self.url[:2]

    @property
    def keys(self) -> dict[str, SecretStr]:
        """Those that are given, by their names in the file."""
        values = self.model_dump(by_alias=True).items()
        return {name: value for name, value in values if isinstance(value, SecretStr) and value}

    @model_validator(mode="after")
    def _check_login(self) -> Self:
        if foreign := [name for name in self.keys if name not in _KEYS[self.scheme]]:
            raise ValueError(f"{foreign[0]} is not for {self.scheme}://")
        if self.keys and self.use_role:
            raise ValueError("expected keys or UseRole, not both")
        if self.scheme == "s3" and len(self.keys) == 1:
            raise ValueError("expected both AccessKeyID and SecretAccessKey")
        if self.scheme == "az" and not (self.account and len(self.keys) + self.use_role == 1):
            raise ValueError("az:// needs Account, and one of AccountKey, SASToken and UseRole")
        return self


class Bucket(NamedTuple):
    name: str
    entry: BucketEntry
    secrets: Mapping[str, Secret]
    use_role: bool

    def rclone_options(self) -> dict[str, str]:
        """Without keys or a role it is anonymous, since rclone might otherwise try a role."""
        keys = {name: secret.value for name, secret in self.secrets.items()}
        backend = {"s3": self._s3, "gs": self._google, "az": self._azure}[self.entry.scheme]
        return {name: str(value) for name, value in backend(keys).items() if value}

    def _s3(self, keys: Mapping[str, str]) -> dict[str, object]:
        return {
            "type": "s3",
            "provider": "Other" if self.entry.endpoint else "AWS",
            "endpoint": self.entry.endpoint,
            "region": self.entry.region,
            "access_key_id": keys.get("AccessKeyID"),
            "secret_access_key": keys.get("SecretAccessKey"),
            "env_auth": self.use_role,
            "no_check_bucket": True,
        }

    def _google(self, keys: Mapping[str, str]) -> dict[str, object]:
        endpoint = self.entry.endpoint.rstrip("/").removesuffix("/storage/v1")
        return {
            "type": "gcs",
            "endpoint": endpoint and f"{endpoint}/storage/v1/",
            "service_account_credentials": keys.get("ServiceAccountKey"),
            "env_auth": self.use_role,
            "anonymous": not (keys or self.use_role),
            "bucket_policy_only": True,
            "no_check_bucket": True,
        }

    def _azure(self, keys: Mapping[str, str]) -> dict[str, object]:
        account, endpoint = self.entry.account, self.entry.endpoint.rstrip("/")
        if "AccountKey" in keys or self.use_role:
            # rclone takes a whole URL only for the emulator, and otherwise the end of a host name.
            is_emulator = endpoint.endswith(f"/{account}")
            return {
                "type": "azureblob",
                "account": account,
                "key": keys.get("AccountKey"),
                "use_msi": self.use_role,
                "use_emulator": is_emulator,
                "endpoint": endpoint if is_emulator else endpoint.partition(f"//{account}.")[2],
            }
        endpoint = endpoint or f"https://{account}.blob.core.windows.net"
        return {
            "type": "azureblob",
            "sas_url": f"{endpoint}?{keys.get('SASToken', '').lstrip('?')}",
        }


class Buckets:
    def __init__(
        self, entries: Mapping[str, BucketEntry], locations: Locations, *, roles: bool
    ) -> None:
        """Without `roles`, UseRole is ignored."""
        buckets = []
        for name, entry in entries.items():
            secrets = {
                key: Secret(written, ("Dispatch", "Buckets", name, key), locations)
                for key, written in entry.keys.items()
            }
            buckets.append(Bucket(name, entry, secrets, entry.use_role and roles))
        self._longest_first = sorted(buckets, key=lambda it: -len(it.entry.url))

    def __iter__(self) -> Iterator[Bucket]:
        return iter(self._longest_first)

    def find(self, url: str) -> Bucket | None:
        return next((bucket for bucket in self if covers(bucket.entry.url, url)), None)

    def logins(self, urls: Iterable[str]) -> dict[str, dict[str, str]]:
        """What rclone needs for these URLs and all that is under them, and nothing else."""
        needed = filter(None, map(self.find, urls))
        return {bucket.entry.url: bucket.rclone_options() for bucket in needed}
