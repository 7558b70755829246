"""Tokens for Azure Resource Manager, from azure-identity."""

import logging
import os
import time
from typing import Any, NamedTuple

import requests
from azure.core.credentials import AccessToken, TokenCredential
from azure.core.exceptions import AzureError
from azure.identity import (
    AzureCliCredential,
    ChainedTokenCredential,
    ClientSecretCredential,
    ManagedIdentityCredential,
    WorkloadIdentityCredential,
)
from libcloud.common.azure_arm import publicEnvironments

from dispatch.cloud.remote import wire
from dispatch.cloud.remote.errors import fit_to_show
from dispatch.config.driver_parameters import DriverParameters
from dispatch.model.cloud import BadCredentials, BadRequest

RENEW_BEFORE = 300.0  # seconds before a token expires

_ENVIRONMENTS = {  # Arvados's names for them, and libcloud's
    "AzurePublicCloud": "default",
    "AzureCloud": "default",
    "AzureChinaCloud": "AzureChinaCloud",
    "AzureUSGovernment": "AzureUSGovernment",
    "AzureUSGovernmentCloud": "AzureUSGovernment",
}
_LIMITS: dict[str, Any] = {"read_timeout": wire.TIMEOUT, "retry_total": 1}

# It logs each failure that it raises, and we report those ourselves, with the secret hidden.
logging.getLogger("azure.identity").setLevel(logging.ERROR)


class Environment(NamedTuple):
    manager: str
    authority: str


def environment(name: str) -> Environment:
    for ours, libclouds in _ENVIRONMENTS.items():
        if ours.lower() == name.lower():
            urls = publicEnvironments[libclouds]
            return Environment(
                urls["resourceManagerEndpointUrl"], urls["activeDirectoryEndpointUrl"]
            )
    raise BadRequest(f"CloudEnvironment must be one of {', '.join(_ENVIRONMENTS)}")


class Login:
    """Blocks. Each setting that is blank comes from the variable that Azure's SDKs read."""

    def __init__(self, parameters: DriverParameters) -> None:
        self._parameters = parameters
        self._tenant = parameters.tenant_id or os.environ.get("AZURE_TENANT_ID", "")
        self._client = parameters.client_id or os.environ.get("AZURE_CLIENT_ID", "")
        secret = parameters.client_secret.get_secret_value()
        self._secret = secret or os.environ.get("AZURE_CLIENT_SECRET", "")
        self._token: AccessToken | None = None

    def token(self) -> str:
        if not self._token or time.time() >= self._token.expires_on - RENEW_BEFORE:
            self._token = self._log_in(environment(self._parameters.cloud_environment))
        return self._token.token

    def forget(self) -> None:
        self._token = None

    def _log_in(self, urls: Environment) -> AccessToken:
        how = "an application's secret or token"
        try:
            with requests.Session() as session:
                if not (credential := self._application(urls, session)):
                    how, credential = "no ClientSecret", self._user_or_machine()
                return credential.get_token(f"{urls.manager.rstrip('/')}/.default")
        except (AzureError, OSError, ValueError) as error:
            why = str(error).replace(self._secret, "[hidden]") if self._secret else str(error)
            raise BadCredentials(f"cannot log in to Azure with {how}: {fit_to_show(why)}") from None

    def _application(self, urls: Environment, session: requests.Session) -> TokenCredential | None:
        token_file = os.environ.get("AZURE_FEDERATED_TOKEN_FILE")
        if not (self._secret or token_file):
            return None
        if not self._tenant:
            raise ValueError("neither TenantID nor AZURE_TENANT_ID is set")
        url = os.environ.get("AZURE_AUTHORITY_HOST") or self._parameters.endpoint or urls.authority
        if url.startswith("http://"):
            url = url.replace("http://", "https://", 1).rstrip("/")
            session.mount(f"{url}/", _WithoutTls())
        # Instance discovery would ask the public cloud about every other authority.
        options: dict[str, Any] = {"authority": url, "disable_instance_discovery": True, **_LIMITS}
        options |= {"tenant_id": self._tenant, "client_id": self._client, "session": session}
        if self._secret:
            return ClientSecretCredential(client_secret=self._secret, **options)
        return WorkloadIdentityCredential(token_file_path=token_file, **options)

    def _user_or_machine(self) -> TokenCredential:
        """Not DefaultAzureCredential, which asks the metadata address before it tries `az`."""
        machine = ManagedIdentityCredential(client_id=self._client or None, **_LIMITS)
        if self._client:
            return machine
        user = AzureCliCredential(tenant_id=self._tenant, process_timeout=int(wire.TIMEOUT))
        return ChainedTokenCredential(user, machine)


class _WithoutTls(requests.adapters.HTTPAdapter):
    """Endpoint may be an http URL, such as a local proxy's, but azure-identity takes only https."""

    def send(self, request: Any, *args: Any, **kwargs: Any) -> requests.Response:
        request.url = request.url.replace("https://", "http://", 1)
        return super().send(request, *args, **kwargs)
