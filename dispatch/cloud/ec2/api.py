"""EC2's query API: signed forms out, XML back."""

import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from types import SimpleNamespace
from urllib.parse import urlencode
from xml.etree.ElementTree import Element, ParseError, fromstring

import botocore.session
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError
from libcloud.common.aws import SignedAWSConnection
from libcloud.common.base import Connection

from dispatch.cloud.remote import wire
from dispatch.cloud.remote.errors import Refusal, error_type_of_status, fit_to_show, require
from dispatch.cloud.remote.replies import every_page, malformed
from dispatch.config.driver_parameters import DriverParameters
from dispatch.model import cloud

VERSION = "2016-11-15"

# The status says little: no capacity is a 500, and throttling a 503.
_CODES: Mapping[type[cloud.CloudError], str] = {
    cloud.RateLimited: "RequestLimitExceeded Throttling ThrottlingException RequestThrottled "
    "EC2ThrottledException RequestResourceCountExceeded",
    cloud.QuotaExceeded: "InstanceLimitExceeded InsufficientAddressCapacity "
    "InsufficientFreeAddressesInSubnet NetworkInterfaceLimitExceeded",
    cloud.FamilyQuotaExceeded: "VcpuLimitExceeded MaxSpotInstanceCountExceeded",
    cloud.DiskQuotaExceeded: "VolumeLimitExceeded InsufficientVolumeCapacity",
    cloud.NoCapacity: "InsufficientInstanceCapacity SpotMaxPriceTooLow UnfulfillableCapacity",
    cloud.BadCredentials: "AuthFailure UnauthorizedOperation InvalidClientTokenId ExpiredToken "
    "RequestExpired SignatureDoesNotMatch",
}
_ERROR_TYPES = {code: error_type for error_type, codes in _CODES.items() for code in codes.split()}


class _SignedConnection(SignedAWSConnection):
    responseCls = wire.Reply  # type: ignore[assignment]
    service_name = "ec2"
    version = VERSION

    def __init__(self, url: str, region: str) -> None:
        super().__init__("", "", url=url, timeout=wire.TIMEOUT, signature_version="4")  # type: ignore[no-untyped-call]
        # All that the signer wants of a driver. libcloud's own does not know every region.
        self.driver = SimpleNamespace(name="EC2", region_name=region)  # type: ignore[assignment]


class Ec2Dialect:
    def __init__(self, parameters: DriverParameters) -> None:
        self._parameters = parameters
        self._session: botocore.session.Session | None = None

    def connect(self) -> Connection:
        region = self._parameters.ec2_region
        require(Region=region)
        domain = "amazonaws.com.cn" if region.startswith("cn-") else "amazonaws.com"
        url = self._parameters.endpoint or f"https://ec2.{region}.{domain}"
        return _SignedConnection(url, region)

    def authorize(self, connection: Connection) -> tuple[Mapping[str, str], str]:
        assert isinstance(connection, _SignedConnection)
        connection.signer.access_key, connection.signer.access_secret, token = self._keys()
        connection.token = token
        return {"Content-Type": "application/x-www-form-urlencoded; charset=utf-8"}, token

    def log_out(self) -> None:
        self._session = None

    def refusal(self, reply: wire.Reply) -> Refusal:
        try:
            root = _parse(reply)
        except cloud.CloudError:
            root = Element("")
        code = root.findtext(".//Code") or f"HTTP {reply.status}"
        message = root.findtext(".//Message") or reply.text
        error_type = _ERROR_TYPES.get(code) or error_type_of_status(reply.status)
        if code == "Unsupported" and "requested instance type" in message:
            error_type = cloud.NoCapacity
        return Refusal(error_type, code, message, reply.status, reply.retry_after)

    def _keys(self) -> tuple[str, str, str]:
        try:
            self._session = self._session or new_session(self._parameters)
            if not (credentials := self._session.get_credentials()):
                raise NoCredentialsError
            keys = credentials.get_frozen_credentials()  # renews those that are about to expire
        except (BotoCoreError, ClientError, OSError, RuntimeError, ValueError) as error:
            raise cloud.BadCredentials(
                f"AccessKeyID is blank, and AWS's usual places failed: {fit_to_show(str(error))}"
            ) from None
        return keys.access_key, keys.secret_key, keys.token or ""


def new_session(parameters: DriverParameters) -> botocore.session.Session:
    """With the configured keys, or else those that AWS's own tools would use."""
    session = botocore.session.Session()
    session.set_config_variable("region", parameters.ec2_region)  # where `aws login` is renewed
    secret = parameters.secret_access_key.get_secret_value()
    if parameters.access_key_id or secret:
        session.set_credentials(parameters.access_key_id, secret)
    return session


class Ec2Api:
    def __init__(self, transport: wire.Wire) -> None:
        self._wire = transport

    async def call(self, action: str, **arguments: object) -> Element:
        form = urlencode({"Action": action, "Version": VERSION, **dict(_flatten("", arguments))})
        writes = not action.startswith("Describe")
        root = _parse(await self._wire.send(wire.Request("POST", "/", body=form, writes=writes)))
        if root.tag != f"{action}Response":
            raise malformed(f"it is not a {action}Response")
        return root

    async def describe(self, action: str, collection: str, **arguments: object) -> list[Element]:
        """The items of `collection`, from every page."""

        async def fetch(cursor: str) -> tuple[Sequence[Element], str]:
            page = await self.call(action, **{"MaxResults": 1000, **arguments}, NextToken=cursor)
            if page.find(collection) is None:
                raise malformed(f"it has no {collection}")
            return page.findall(f"{collection}/item"), page.findtext("nextToken", "")

        return await every_page(fetch)


def filters(wanted: Mapping[str, Sequence[str]]) -> list[dict[str, object]]:
    return [{"Name": name, "Value": list(values)} for name, values in wanted.items()]


def tag_list(tags: Mapping[str, str]) -> list[dict[str, str]]:
    return [{"Key": key, "Value": value} for key, value in tags.items()]


def text(element: Element, path: str) -> str:
    if not (found := element.findtext(path)):
        raise malformed(f"it has no {path}")
    return found


def whole_number(element: Element, path: str) -> int:
    """0 if it is absent."""
    if not re.fullmatch(r"[0-9]{1,18}", digits := element.findtext(path) or "0"):
        raise malformed(f"{path} is not a whole number")
    return int(digits)


def timestamp(element: Element, path: str) -> datetime:
    try:
        time = datetime.fromisoformat(text(element, path))
        if time.tzinfo:
            return time
    except ValueError:
        pass
    raise malformed(f"{path} is not a time")


def is_local_to_subnet(refusal: Refusal) -> bool:
    """Capacity and the types on offer belong to a zone, and each subnet is in one."""
    if refusal.code.startswith("InvalidParameter"):
        return bool(re.search(r"subnet|free IPv[46] addresses", refusal.message, re.IGNORECASE))
    return (
        refusal.error_type is cloud.NoCapacity
        or refusal.code in ("Unsupported", "InsufficientVolumeCapacity")
        or "Subnet" in refusal.code
    )


def _flatten(name: str, value: object) -> Iterator[tuple[str, str]]:
    """{"A": [{"B": True}]} is A.1.B=true. Blank values are left out."""
    if isinstance(value, Mapping):
        for key, member in value.items():
            yield from _flatten(f"{name}.{key}" if name else key, member)
    elif isinstance(value, list | tuple):
        for number, item in enumerate(value, 1):
            yield from _flatten(f"{name}.{number}", item)
    elif isinstance(value, bool):
        yield name, str(value).lower()
    elif value not in (None, "") or name.endswith(".Value"):  # but a tag's may be blank
        yield name, str(value)


def _parse(reply: wire.Reply) -> Element:
    try:
        root = fromstring(reply.body)
    except (ParseError, LookupError, ValueError) as error:
        raise malformed(f"it is not XML: {error}") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]  # EC2's imitators differ in their namespaces
    return root
