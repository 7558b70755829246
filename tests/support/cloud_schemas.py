"""Checks against the schemas in the clouds' own SDKs, so that no fake can share our mistake."""

import enum
import functools
import importlib
import importlib.resources
import inspect
import json
import re
import typing
from datetime import datetime
from urllib.parse import parse_qsl
from xml.sax.saxutils import escape

import botocore.session
from botocore.validate import validate_parameters

# AWS: botocore's service models

_JSON_SERVICES = {"ssm": "ssm", "pricing": "pricing", "servicequotas": "service-quotas"}


@functools.cache
def _aws_model(service):
    return botocore.session.Session().get_service_model(service)


def _ec2_model():
    return _aws_model("ec2")


def ec2_instance_types():
    return _ec2_model().shape_for("InstanceType").enum


def read_aws_json_request(call):
    """The service as it is named in signatures, the action and its arguments."""
    prefix, _, action = call.headers["X-Amz-Target"].partition(".")
    (model,) = (
        m for m in map(_aws_model, _JSON_SERVICES.values()) if m.metadata["targetPrefix"] == prefix
    )
    validate_parameters(call.json, model.operation_model(action).input_shape)
    return model.signing_name, action, call.json


def check_aws_reply(service, action, result):
    shape = _aws_model(_JSON_SERVICES[service]).operation_model(action).output_shape
    validate_parameters(result, shape)
    return result


def read_ec2_request(form):
    """The action and its arguments, as one would pass them to boto3."""
    form = dict(form)
    assert form.pop("Version") == _ec2_model().api_version
    operation = _ec2_model().operation_model(form.pop("Action"))
    arguments = _take(form, operation.input_shape, "") or {}
    if "MaxResults" in arguments:  # botocore checks only the lower bound
        limit = operation.input_shape.members["MaxResults"].metadata.get("max", 1000)
        assert arguments["MaxResults"] <= limit, f"MaxResults cannot be above {limit}"
    assert not form, f"{operation.name} has no {sorted(form)}"
    validate_parameters(arguments, operation.input_shape)
    for condition in arguments.get("Filters", ()):
        name = re.sub("^tag:.*", "tag:&lt;key&gt;", condition["Name"])
        known = operation.input_shape.members["Filters"].documentation
        assert f"<code>{name}</code>" in known, f"{operation.name} has no filter {name}"
    return operation.name, arguments


def _take(form, shape, key):
    if key and key not in form and not any(other.startswith(f"{key}.") for other in form):
        return None
    if shape.type_name == "structure":
        members = {}
        for name, member in shape.members.items():
            sent = member.serialization.get("queryName") or member.serialization.get("name", name)
            path = f"{key}.{sent[0].upper()}{sent[1:]}".lstrip(".")
            if (value := _take(form, member, path)) is not None:
                members[name] = value
        return members
    if shape.type_name == "list":
        items = []
        while (item := _take(form, shape.member, f"{key}.{len(items) + 1}")) is not None:
            items.append(item)
        return items
    text = form.pop(key)
    assert text in (shape.metadata.get("enum") or [text]), f"{key} cannot be {text}"
    readers = {
        "integer": int,
        "boolean": {"true": True, "false": False}.__getitem__,
        "timestamp": datetime.fromisoformat,
    }
    return readers.get(shape.type_name, str)(text)


def write_ec2_reply(action, result):
    """XML, from what boto3 would return."""
    shape = _ec2_model().operation_model(action).output_shape
    namespace = _ec2_model().metadata["xmlNamespace"]
    content = _xml(shape, result) if shape else "<return>true</return>"
    return f'<{action}Response xmlns="{namespace}/">{content}</{action}Response>'


def _xml(shape, value):
    def element(member, default_name, content):
        name = member.serialization.get("name", default_name)
        return f"<{name}>{_xml(member, content)}</{name}>"

    if shape.type_name == "structure":
        return "".join(element(shape.members[k], k, v) for k, v in value.items() if v is not None)
    if shape.type_name == "list":
        return "".join(element(shape.member, "member", item) for item in value)
    if shape.type_name == "timestamp":
        return value.isoformat(timespec="milliseconds").replace("+00:00", "Z")
    assert value in (shape.metadata.get("enum") or [value])
    return json.dumps(value) if shape.type_name == "boolean" else escape(str(value))


# GCE: the discovery documents in google-api-python-client

_GCE_RESOURCES = (
    "firewalls globalOperations instances machineTypes networks projects regions zoneOperations"
)


@functools.cache
def _discovery(api):
    package = importlib.resources.files("googleapiclient")
    return json.loads((package / f"discovery_cache/documents/{api}.v1.json").read_bytes())


@functools.cache
def _gce_schemas():
    return _discovery("cloudbilling")["schemas"] | _discovery("compute")["schemas"]


@functools.cache
def _gce_methods():
    """Each method, with the pattern of its whole path."""
    compute, billing = _discovery("compute"), _discovery("cloudbilling")
    resources = [(compute, compute["resources"][name]) for name in _GCE_RESOURCES.split()]
    resources.append((billing, billing["resources"]["services"]["resources"]["skus"]))
    return [
        (
            method,
            re.sub(r"\{(\w+)\}", r"(?P<\1>[^/]+)", f"/{api['servicePath']}{method['flatPath']}"),
        )
        for api, resource in resources
        for method in resource["methods"].values()
    ]


def read_gce_request(call):
    """The method's id, such as compute.instances.insert, and its path's parameters."""
    for method, path in _gce_methods():
        if method["httpMethod"] == call.method and (match := re.fullmatch(path, call.path)):
            assert call.query.keys() <= method["parameters"].keys(), f"{call.query} is unknown"
            for name, value in (match.groupdict() | call.query).items():
                pattern = method["parameters"].get(name, {}).get("pattern", ".*")
                assert re.fullmatch(pattern, value), f"{name} cannot be {value}"
            assert bool(call.body) == ("request" in method)
            if call.body:
                check_gce(call.json, method["request"]["$ref"], method["id"])
            return method["id"], match.groupdict()
    raise AssertionError("there is no such method")


def check_gce(value, schema_name, method=None):
    _check_gce(value, {"$ref": schema_name}, schema_name, method)
    return value


def _check_gce(value, schema, where, method):
    schema = _gce_schemas()[schema["$ref"]] if "$ref" in schema else schema
    types = {"object": dict, "array": list, "string": str, "boolean": bool}
    types |= {"integer": int, "number": float}
    assert type(value) is types[schema["type"]], f"{where} must be {schema['type']}"
    if schema["type"] == "array":
        for item in value:
            _check_gce(item, schema["items"], f"{where}[]", method)
    elif schema["type"] == "object":
        known = schema.get("properties", {})
        for name, member in known.items():
            required = method in member.get("annotations", {}).get("required", ())
            assert name in value or not required, f"{where} needs {name}"
        for name, item in value.items():
            member = known.get(name) or schema.get("additionalProperties")
            assert member, f"{where} has no {name}"
            _check_gce(item, member, f"{where}.{name}", method)
    else:
        assert value in schema.get("enum", [value]), f"{where} cannot be {value}"
        assert re.fullmatch(schema.get("pattern", "(?s).*"), str(value)), f"{where} is malformed"


# Azure: the request builders, TypedDicts, models and enums of the azure-mgmt packages


@functools.cache
def _azure_route(package, name):
    """Its method, the pattern of its path, and the names in its query."""
    operations = importlib.import_module(f"azure.mgmt.{package}.operations._operations")
    build = getattr(operations, f"build_{name}_request")
    parameters = inspect.signature(build).parameters.values()
    request = build(**{p.name: f"__{p.name}__" for p in parameters if p.kind != p.VAR_KEYWORD})
    path, _, query = request.url.partition("?")
    return request.method, re.sub(r"__(\w+)__", r"(?P<\1>[^/]+)", path), dict(parse_qsl(query))


def azure_operation(package, name, call):
    """The parameters in the call's path, if the SDK's operation of that name makes such calls."""
    method, path, query = _azure_route(package, name)
    if not (call.method == method and (match := re.fullmatch(path, call.path))):
        return None
    assert call.query.keys() <= {*query, "$skiptoken"}, f"{call.query} is unknown to {name}"
    return match.groupdict()


def check_azure_model(value, package, type_name):
    """For the types that have no TypedDict. It checks only the names of fields."""
    _check_fields(
        getattr(importlib.import_module(f"azure.mgmt.{package}.models"), type_name)(value)
    )
    return value


def _check_fields(model):
    fields = {field._rest_name: name for name, field in model._attr_to_rest_field.items()}
    for key in model:
        assert key in fields, f"{type(model).__name__} has no {key}"
        value = getattr(model, fields[key])
        for item in value if isinstance(value, list) else [value]:
            if hasattr(item, "_attr_to_rest_field"):
                _check_fields(item)


def check_azure(value, package, type_name):
    _check_azure(value, typing.ForwardRef(type_name), f"azure.mgmt.{package}", type_name)
    return value


def _azure_type(package, hint):
    name = hint.__forward_arg__ if isinstance(hint, typing.ForwardRef) else hint
    if name == "VirtualMachineSizeTypes":  # Microsoft stopped adding to it years ago
        return str
    if not isinstance(name, str):
        return hint
    typed_dict = getattr(importlib.import_module(f"{package}.types"), name, None)
    return typed_dict or getattr(importlib.import_module(f"{package}.models"), name)


def _check_azure(value, hint, package, where):
    hint = _azure_type(package, hint)
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Required or origin is typing.Union:
        # Union[str, SomeEnum] allows for values yet to come. We must keep to the known ones.
        narrowest = [argument for argument in arguments if argument is not type(None)][-1]
        _check_azure(value, narrowest, package, where)
    elif origin in (list, dict):
        assert type(value) is origin, f"{where} must be a {origin.__name__}"
        for item in value.values() if origin is dict else value:
            _check_azure(item, arguments[-1], package, f"{where}[]")
    elif issubclass(hint, enum.Enum):
        assert value in [member.value for member in hint], f"{where} cannot be {value}"
    elif hasattr(hint, "__required_keys__"):
        for name, member in hint.__annotations__.items():
            required = typing.get_origin(member) is typing.Required
            assert name in value or not required, f"{where} needs {name}"
        for name, item in value.items():
            assert name in hint.__annotations__, f"{where} has no {name}"
            _check_azure(item, hint.__annotations__[name], package, f"{where}.{name}")
    else:
        allowed = (int, float) if hint is float else (hint,)
        assert type(value) in allowed, f"{where} must be a {hint.__name__}"
