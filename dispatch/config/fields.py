"""The types of value that settings have. Every scalar arrives as the text that was written."""

import re
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from typing import Annotated, ClassVar
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field
from pydantic.alias_generators import to_pascal

from dispatch.model.units import parse_duration, parse_size


class Section(BaseModel):
    """A YAML mapping with fixed keys: `max_instances` is written `MaxInstances`."""

    model_config = ConfigDict(
        frozen=True, alias_generator=to_pascal, allow_inf_nan=False, hide_input_in_errors=True
    )

    # Keys that Arvados has here and we do not read. None: too many to name, so allow any.
    others: ClassVar[str | None] = ""


def _parsed_by(parse: Callable[[str], float]) -> BeforeValidator:
    # A list or mapping fails as "" does, with the message that shows the syntax.
    return BeforeValidator(lambda value: parse(value if isinstance(value, str) else ""))


def _from_yaml_number(value: object) -> object:
    """To YAML, 1e3 and 0x40 are whole numbers too."""
    with suppress(ValueError, InvalidOperation):
        if isinstance(value, str) and re.fullmatch(r"\+?0[xob]\w{1,64}", value):
            return str(int(value, 0))
        if isinstance(value, str) and re.fullmatch(r"\+?[\d._]{1,40}[eE][-+]?\d\d?", value):
            return f"{Decimal(value):f}"
    return value


def _names(value: object) -> object:
    if isinstance(value, str):
        return [value] if value else []
    return list(value) if isinstance(value, dict) else value


def checked_url(text: str) -> str:
    try:
        url = urlsplit(text)
        valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        valid = False
    if text and not (valid and text.isprintable() and " " not in text):
        raise ValueError("expected a URL such as https://host.example:8443")
    if text and "@" in url.netloc:
        raise ValueError("expected a URL with no user or password in it")
    return text


def matching(pattern: str, expected: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"expected {expected}")
        return text

    return AfterValidator(check)


_YamlNumber = BeforeValidator(_from_yaml_number)
Size = Annotated[int, _parsed_by(parse_size), _YamlNumber]
Duration = Annotated[float, _parsed_by(parse_duration)]
Count = Annotated[int, Field(ge=0, le=10**9), _YamlNumber]
Number = Annotated[float, Field(ge=0, le=10**9), _YamlNumber]
PortNumber = Annotated[int, Field(ge=1, le=65535)]
Url = Annotated[str, AfterValidator(checked_url)]  # or blank
Names = Annotated[tuple[str, ...], BeforeValidator(_names)]  # one, a list, or a mapping's keys
