"""Containers.CloudVMs.DriverParameters: the keys of every driver, side by side."""

import os
from functools import cached_property

from pydantic import Field, SecretStr, field_validator

from dispatch.config.fields import Duration, Names, Number, Section, Url

QUOTA_GROUPS = {**dict.fromkeys("acdhimrtz", "standard"), "vt": "g", "p5": "p5"}


class DriverParameters(Section):
    admin_username: str = "crunch"
    endpoint: Url = ""
    public_ip: bool = Field(False, alias="PublicIP")
    spot_price_update_interval: Duration = 24 * 3600.0

    # ec2
    access_key_id: str = Field("", alias="AccessKeyID")
    secret_access_key: SecretStr = SecretStr("")
    region: str = ""
    security_group_ids: Names = Field((), alias="SecurityGroupIDs")
    subnet_id: Names = Field((), alias="SubnetID")
    ebs_volume_type: str = Field("gp2", alias="EBSVolumeType")
    ebs_price: Number = Field(0.10, alias="EBSPrice")
    iam_instance_profile: str = Field("", alias="IAMInstanceProfile")
    instance_type_quota_groups: dict[str, str] = QUOTA_GROUPS

    # azure
    subscription_id: str = Field("", alias="SubscriptionID")
    client_id: str = Field("", alias="ClientID")
    client_secret: SecretStr = SecretStr("")
    tenant_id: str = Field("", alias="TenantID")
    cloud_environment: str = "AzurePublicCloud"
    location: str = "centralus"
    resource_group: str = ""
    network_resource_group: str = ""
    network: str = ""
    subnet: str = ""
    image_resource_group: str = ""
    shared_image_gallery_name: str = ""
    shared_image_gallery_image_version: str = ""
    storage_account: str = ""
    blob_container: str = ""
    delete_dangling_resources_after: Duration = 20.0
    managed_identity: str = ""

    # gce, which has Network and Subnet too
    project: str = ""
    zone: Names = ()
    credentials_file: str = ""
    service_account: str = ""
    disk_type: str = ""
    network_tags: Names = ()

    @field_validator("instance_type_quota_groups")
    @classmethod
    def _add_to_the_defaults(cls, groups: dict[str, str]) -> dict[str, str]:
        return QUOTA_GROUPS | groups

    @cached_property
    def ec2_region(self) -> str:
        return self.region or os.environ.get("AWS_REGION") or _region_of_aws_profile()


def _region_of_aws_profile() -> str:
    import botocore.session  # slow to import
    from botocore.exceptions import BotoCoreError

    try:
        return botocore.session.Session().get_config_variable("region") or ""
    except BotoCoreError:  # there is no such profile, or its file cannot be read
        return ""
