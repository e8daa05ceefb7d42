"""ControlNets and IP-Adapters in webui's text, where each is a "unit" of its ControlNet extension."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sdcli.errors import RequestError
from sdcli.pictures.infotext import folded
from sdcli.pictures.record import Source
from sdcli.request import SETTINGS
from sdcli.settings.control import MAX_CONTROLS, ControlUnit

_KEYS = {
    "preprocess": "Module", "strength": "Weight", "start": "Guidance Start", "end": "Guidance End",
    "mode": "Control Mode", "type": "Control Type",
}  # fmt: skip
MODULES = {"none": "none", "canny": "canny", "invert": "invert", "invert (from white bg & black line)": "invert"}
MODES = {"Balanced": "balanced", "My prompt is more important": "prompt", "ControlNet is more important": "control"}
_LABELS = {value: label for label, value in (MODULES | MODES).items()}
_OURS = {folded(label): value for value, label in _LABELS.items()}
ADAPTER_MODULE = "ip-adapter-auto"
_UNIT = re.compile(r"controlnet\d{0,2}")
_MODEL = re.compile(r"(?P<name>.*?)(?: ?\[(?P<hash>[0-9a-f]*)\])?", re.DOTALL)
_THRESHOLDS = {"Threshold A": "100", "Threshold B": "200"}
_WHOLE_RANGE = {"Guidance Start": "0", "Guidance End": "1"}
_FIXED = {"Resize Mode": "Crop and Resize", "Hr Option": "Both"}
_RESPELLED = {  # some versions write a choice's number, or its name in their code
    "Resize Mode": {"1": "Crop and Resize", "ResizeMode.INNER_FIT": "Crop and Resize"},
    "Hr Option": {"HiResFixOption.BOTH": "Both"},
    "Control Mode": {str(number): label for number, label in enumerate(MODES)},
}


def is_adapter_module(name: str) -> bool:
    """Such as ip-adapter_clip_h, or Forge's CLIP-ViT-H (IPAdapter)."""
    return "ipadapter" in name.lower().replace("-", "")


def written(settings: Mapping[str, Any], sources: Sequence[Source]) -> Iterator[tuple[str, str]]:
    """The sources' names hold no commas or colons."""
    units: list[dict[str, object]] = []
    for index, source in enumerate(each for each in sources if each.role == "control_net"):
        unit = _unit("", source)
        for field, key in _KEYS.items():
            values = settings.get(f"control_{field}") or [ControlUnit._field_defaults[field]]
            unit[key] = _LABELS.get(value := values[index % len(values)], value)
        thresholds = _THRESHOLDS if unit["Module"] == "canny" else {}
        units.append({key: value for key, value in unit.items() if value != "auto"} | thresholds)
    for source in (each for each in sources if each.role == "ip_adapter"):
        units.append(_unit(ADAPTER_MODULE, source) | {"Weight": settings["ip_adapter_strength"]})
    for index, unit in enumerate(units):
        yield f"ControlNet {index}", ", ".join(f"{key}: {value}" for key, value in unit.items())


def _unit(module: str, source: Source) -> dict[str, object]:
    return {"Module": module, "Model": f"{source.name} [{source.hash}]" if source.hash else source.name}


def take(pairs: dict[str, str]) -> tuple[dict[str, Any], list[Source], list[str]]:
    """Removes the units. Gives their settings, their files, and what sdcli cannot honour."""
    settings: dict[str, Any] = {}
    sources, unhonoured = [], []
    for key in [key for key in pairs if _UNIT.fullmatch(key)][: MAX_CONTROLS + 1]:
        items = (item.partition(":") for item in pairs.pop(key).split(","))
        unit = {folded(name).replace("preprocessor", "module"): value.strip() for name, _, value in items}
        for label, spellings in _RESPELLED.items():
            if (spelled := unit.get(folded(label), "")) in spellings:
                unit[folded(label)] = spellings[spelled]
        model = _MODEL.fullmatch(unit.get("model", "")[:300])
        is_adapter = is_adapter_module(module := unit.get("module", ""))
        if not model or model["name"] in ("", "None"):  # such as "reference", which is no network
            unhonoured.append(f"ControlNet Module: {module[:60]}")
            continue
        if is_adapter and "ip_adapter_strength" in settings:
            unhonoured.append(f"a further IP-Adapter: {model['name'][:60]}")
            continue
        sources.append(Source("ip_adapter" if is_adapter else "control_net", model["name"], model["hash"] or ""))
        for field in ["strength"] if is_adapter else _KEYS:
            name, text = f"{'ip_adapter' if is_adapter else 'control'}_{field}", unit.get(folded(_KEYS[field]))
            default = ControlUnit._field_defaults[field]
            try:
                value = SETTINGS[name].check(default if text is None else _value(text, type(default)))
            except (ValueError, RequestError):
                value = SETTINGS[name].check(default)
                unhonoured.append(f"ControlNet {_KEYS[field]}: {str(text)[:60]}")
            settings[name] = value if is_adapter else settings.get(name, ()) + value
        fixed = _FIXED | (_WHOLE_RANGE if is_adapter else _THRESHOLDS if module == "canny" else {})
        for label, ours in fixed.items():
            if (theirs := unit.get(folded(label), ours)).removesuffix(".0") != ours:
                unhonoured.append(f"ControlNet {label}: {theirs[:60]}")
    return settings, sources, unhonoured


def _value(text: str, kind: type) -> object:
    return float(text) if kind is float else _OURS.get(folded(text.removeprefix("ControlMode.")), text.lower())
