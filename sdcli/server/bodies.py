"""The schemas of requests, derived from the declarations in `sdcli.settings`."""

from collections.abc import Iterable
from types import GenericAlias
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from sdcli.settings.declare import Setting


def _whole(value: object) -> object:
    return int(value) if isinstance(value, float) and abs(value) < 2**53 else value


Whole = Annotated[int, BeforeValidator(_whole)]  # webui cuts 20.7 to 20


class Lenient(BaseModel):
    """Null is absent. Unknown fields are dropped unread: front ends send their private keys, and even passwords."""

    model_config = ConfigDict(allow_inf_nan=False, protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, body: Any) -> Any:
        return {key: value for key, value in body.items() if value is not None} if isinstance(body, dict) else body


class Exact(Lenient):
    model_config = ConfigDict(extra="forbid")


def field_of(setting: Setting, default: object = None) -> tuple[Any, Any]:
    """Ranges are checked by the setting itself, and only if it has an effect."""
    kind: Any = str if setting.names else Whole if setting.kind is int else setting.kind
    remark = {"picture": " In base64.", "model": " Here, only a name in the server's library."}.get(setting.names or "")
    kind = GenericAlias(list, kind) | kind if setting.repeatable else kind
    return kind | None, Field(default, description=setting.help + (remark or ""))


def fields_of(settings: Iterable[Setting]) -> dict[str, Any]:
    return {setting.name: field_of(setting) for setting in settings if setting.names != "path"}


def given(body: BaseModel) -> dict[str, Any]:
    return {name: getattr(body, name) for name in body.model_fields_set}
