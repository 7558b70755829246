"""Logins to a cloud's own registry, made from the VM's role.

Only a registry named in `Dispatch.RoleRegistries` leads here, since this asks the metadata service.
"""

from __future__ import annotations

import base64
import hashlib
import hmac
import json
import os
import re
import time
from collections.abc import Mapping
from urllib.parse import urlencode, urlsplit

from .logins import Login, LoginError
from .metadata import NoAnswer, base_url, ec2_session, fetch
from .wire import Json

ECR_HOST = re.compile(r"\d{12}\.dkr\.ecr(?:-fips)?\.([a-z0-9-]+)\.(amazonaws\.com(?:\.cn)?)")
ACR_USER = "00000000-0000-0000-0000-000000000000"  # which tells it that the password is a token


def role_login(cloud: str, registry: str) -> Login:
    try:
        return {"ec2": _ecr, "gce": _artifact_registry, "azure": _acr}[cloud](registry)
    except NoAnswer as error:
        hint = ": has the VM a role, and may the role pull images?" if error.status else ""
        raise LoginError(f"{error}{hint}") from None
    except (KeyError, IndexError, TypeError, ValueError):
        raise LoginError(f"the VM's role gave no token for {registry}") from None


def _ecr(registry: str) -> Login:
    if not (host := ECR_HOST.fullmatch(registry)):
        raise LoginError(f"{registry} is not a registry of ECR")
    region, domain = host.groups()
    url = os.environ.get("AWS_ENDPOINT_URL_ECR") or f"https://api.ecr.{region}.{domain}"
    headers = {
        "content-type": "application/x-amz-json-1.1",
        "host": urlsplit(url).netloc,
        "x-amz-date": time.strftime("%Y%m%dT%H%M%SZ", time.gmtime()),
        "x-amz-target": "AmazonEC2ContainerRegistry_V20150921.GetAuthorizationToken",
    }
    keys, body = _instance_profile_keys(), "{}"
    headers["x-amz-security-token"] = keys["Token"]
    headers["authorization"] = _signature(keys, region, headers, body)
    answer = json.loads(fetch("POST", f"{url.rstrip('/')}/", headers, body))
    token = base64.b64decode(answer["authorizationData"][0]["authorizationToken"]).decode()
    username, password = token.split(":", 1)
    return {"username": username, "password": password}


def _instance_profile_keys() -> Json:
    session = ec2_session()
    roles = f"{base_url('ec2')}/latest/meta-data/iam/security-credentials/"
    return dict(json.loads(fetch("GET", roles + fetch("GET", roles, session).strip(), session)))


def _signature(keys: Json, region: str, headers: Mapping[str, str], body: str) -> str:
    """AWS Signature Version 4, of a POST to /."""
    names, date = sorted(headers), headers["x-amz-date"]
    listed = [f"{name}:{headers[name]}" for name in names]
    request = "\n".join(["POST", "/", "", *listed, "", ";".join(names), _sha256(body)])
    scope = [date[:8], region, "ecr", "aws4_request"]
    signed = "\n".join(["AWS4-HMAC-SHA256", date, "/".join(scope), _sha256(request)])
    digest = f"AWS4{keys['SecretAccessKey']}".encode()
    for part in (*scope, signed):
        digest = hmac.digest(digest, part.encode(), "sha256")
    return (
        f"AWS4-HMAC-SHA256 Credential={keys['AccessKeyId']}/{'/'.join(scope)}, "
        f"SignedHeaders={';'.join(names)}, Signature={digest.hex()}"
    )


def _artifact_registry(registry: str) -> Login:
    url = f"{base_url('gce')}/computeMetadata/v1/instance/service-accounts/default/token"
    answer = json.loads(fetch("GET", url, {"Metadata-Flavor": "Google"}))
    return {"username": "oauth2accesstoken", "password": answer["access_token"]}


def _acr(registry: str) -> Login:
    query = {"api-version": "2018-02-01", "resource": "https://containerregistry.azure.net"}
    url = f"{base_url('azure')}/metadata/identity/oauth2/token?{urlencode(query)}"
    token = json.loads(fetch("GET", url, {"Metadata": "true"}))["access_token"]
    form = urlencode({"grant_type": "access_token", "service": registry, "access_token": token})
    scheme = "http" if re.fullmatch(r"127(\.\d+){3}(:\d+)?", registry) else "https"  # as Docker
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    answer = json.loads(fetch("POST", f"{scheme}://{registry}/oauth2/exchange", headers, form))
    return {"username": ACR_USER, "password": answer["refresh_token"]}


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
