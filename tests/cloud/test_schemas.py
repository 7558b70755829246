"""The checks that the fakes make can fail."""

import pytest

from tests.support.cloud_schemas import check_azure, check_azure_model, check_gce, read_ec2_request

LAUNCH = {"Action": "RunInstances", "Version": "2016-11-15", "MinCount": "1", "MaxCount": "1"}


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        ({"NetworkInterface.1.Groups.1": "sg-1"}, "has no"),
        ({"NetworkInterface.2.DeviceIndex": "0"}, "has no"),
        ({"MetadataOptions.HttpTokens": "Required"}, "cannot be"),
    ],
)
def test_ec2(fault, complaint):
    read_ec2_request(LAUNCH)
    with pytest.raises(AssertionError, match=complaint):
        read_ec2_request(LAUNCH | fault)


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        ({"name": "Capital"}, "malformed"),
        ({"disks": [{"autodelete": True}]}, "has no"),
        ({"disks": [{"initializeParams": {"diskSizeGb": 10}}]}, "must be string"),
        ({"scheduling": {"provisioningModel": "Spot"}}, "cannot be"),
    ],
)
def test_gce(fault, complaint):
    with pytest.raises(AssertionError, match=complaint):
        check_gce(fault, "Instance")


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        ({"priority": "spot"}, "cannot be"),
        ({"billingProfile": {"maxPrice": "-1"}}, "must be a float"),
        ({"storageProfile": {"osDisk": {"name": "a"}}}, "needs createOption"),
        ({"networkProfile": {"networkInterfaces": [{"primary": True}]}}, "has no"),
    ],
)
def test_azure(fault, complaint):
    with pytest.raises(AssertionError, match=complaint):
        check_azure({"location": "here", "properties": fault}, "compute", "VirtualMachine")


def test_azure_models():
    check_azure_model({"name": {"value": "cores"}}, "compute", "Usage")
    with pytest.raises(AssertionError, match="UsageName has no text"):
        check_azure_model({"name": {"text": "cores"}}, "compute", "Usage")
