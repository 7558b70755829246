"""The EC2 key pair that holds the dispatcher's public key."""

import base64
import hashlib

from cryptography.hazmat.primitives import serialization

from dispatch.cloud.ec2.api import Ec2Api, filters
from dispatch.cloud.remote.errors import Refusal
from dispatch.model.cloud import BadRequest


async def find_or_import(api: Ec2Api, public_key: str) -> str:
    """The pair's name. One that we import is named as arvados-dispatch-cloud would name it."""
    known_as = fingerprints(public_key)
    found = await api.call("DescribeKeyPairs", Filter=filters({"fingerprint": known_as}))
    if name := found.findtext("keySet/item/keyName"):
        return name
    name = f"arvados-dispatch-keypair-{known_as[0]}"
    material = base64.b64encode(public_key.encode()).decode()
    try:
        await api.call("ImportKeyPair", KeyName=name, PublicKeyMaterial=material)
    except Refusal as refusal:
        if refusal.code != "InvalidKeyPair.Duplicate":
            raise
    return name


def is_missing(error: BaseException) -> bool:
    """Whether a launch was refused for want of its key pair, and surely made nothing."""
    refused = (BadRequest, "InvalidKeyPair.NotFound")
    return isinstance(error, Refusal) and (error.error_type, error.code) == refused


def fingerprints(public_key: str) -> list[str]:
    """Each way in which EC2 might write this key's fingerprint."""
    algorithm, blob = public_key.split()[:2]
    if algorithm == "ssh-rsa":
        der = serialization.load_ssh_public_key(public_key.encode()).public_bytes(
            serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
        )
        digests = (hashlib.new(name, der, usedforsecurity=False) for name in ("md5", "sha1"))
        return [digest.digest().hex(":") for digest in digests]
    padded = base64.b64encode(hashlib.sha256(base64.b64decode(blob)).digest()).decode()
    return [prefix + form for prefix in ("SHA256:", "") for form in (padded, padded.rstrip("="))]
