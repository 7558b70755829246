"""AWS's services other than EC2 itself: parameters, prices and quotas, through botocore."""

import asyncio
from contextlib import closing
from typing import Any
from urllib.parse import urlsplit

from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

from dispatch.cloud.ec2.api import new_session
from dispatch.cloud.remote import wire
from dispatch.cloud.remote.errors import (
    Refusal,
    error_type_of_message,
    error_type_of_status,
    fit_to_show,
)
from dispatch.config.driver_parameters import DriverParameters
from dispatch.model.cloud import BadCredentials, CloudError, RateLimited

_ERROR_TYPES = {
    r"^Throttling|^TooManyRequests": RateLimited,
    r"^(AccessDenied|UnrecognizedClient|InvalidSignature|ExpiredToken)": BadCredentials,
}


class Services:
    def __init__(self, parameters: DriverParameters) -> None:
        self._parameters = parameters

    async def call(self, service: str, method: str, region: str = "", **arguments: object) -> Any:
        """The result as boto3 gives it, with all its pages. Raises Refusal or CloudError."""
        try:
            return await asyncio.to_thread(self._call, service, method, region, arguments)
        except ClientError as error:
            code, message = (error.response["Error"].get(key, "") for key in ("Code", "Message"))
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            known = error_type_of_message(_ERROR_TYPES, code, message)
            raise Refusal(known or error_type_of_status(status), code, message, status) from None
        except (BotoCoreError, ValueError) as error:
            error_type = BadCredentials if isinstance(error, NoCredentialsError) else CloudError
            raise error_type(f"{service}: {fit_to_show(str(error))}") from None

    def _call(self, service: str, method: str, region: str, arguments: dict[str, object]) -> Any:
        client = new_session(self._parameters).create_client(
            service,
            region_name=region or None,
            endpoint_url=self._endpoint(),
            config=Config(
                connect_timeout=wire.TIMEOUT,
                read_timeout=wire.TIMEOUT,
                retries={"mode": "standard", "total_max_attempts": wire.ATTEMPTS},
            ),
        )
        with closing(client):
            if client.can_paginate(method):
                return client.get_paginator(method).paginate(**arguments).build_full_result()
            return getattr(client, method)(**arguments)

    def _endpoint(self) -> str | None:
        """An Endpoint that is AWS's own, such as a VPC endpoint, serves only EC2."""
        host = urlsplit(self._parameters.endpoint).hostname or ""
        is_awss = host.endswith((".amazonaws.com", ".amazonaws.com.cn", ".api.aws"))
        return self._parameters.endpoint if host and not is_awss else None
