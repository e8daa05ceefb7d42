"""`--from`: an earlier picture's settings as defaults, and what must hold before it is made again."""

import re
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from os.path import expanduser
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from sdcli.commands.console import notice
from sdcli.commands.pipes import PIPE
from sdcli.errors import FileError, RequestError
from sdcli.files import failing_as
from sdcli.pictures.record import Record, Source
from sdcli.prompts.syntax import lora_tags, newly_syntax
from sdcli.prompts.templates import with_plain_braces
from sdcli.request import SETTINGS, Request, checked, not_overruled, request_from
from sdcli.sampling.names import usual_scheduler
from sdcli.settings.control import PICTURE_OF, STRENGTH_OF
from sdcli.settings.declare import settings_of
from sdcli.settings.load import ModelSettings

if TYPE_CHECKING:
    from sdcli import Engine
    from sdcli.client.engine import RemoteEngine
    from sdcli.pictures.metadata import Metadata

_MAX_BYTES = 256 << 20
_NEEDED_PICTURE = PICTURE_OF | {"clip_vision": "ip_adapter_image"}


@dataclass(frozen=True)
class Earlier:
    record: Record
    label: str = ""  # empty without --from
    saved: Mapping[str, Any] = field(default_factory=dict)  # the user's defaults, for what the picture leaves open

    @classmethod
    def read(cls, source: Path | None, asked: Mapping[str, Any], saved: Mapping[str, Any]) -> Self:
        if source is None:
            return cls(Record({}), saved=saved)
        label = "Standard input" if str(source) == PIPE else str(source)
        metadata = _metadata(source, label)
        if (found := metadata.record()) is None:
            if metadata.other_format:
                raise FileError(f"{label} holds {metadata.other_format}, which sdcli does not read.")
            raise FileError(f"{label} holds no settings from sdcli or webui. Editors and websites often strip them.")
        record, unhonoured = found
        if unhonoured:
            notice(f"sdcli cannot honour these settings of {label}: {'; '.join(unhonoured[:40])}.")
        if metadata.postprocessing or _is_larger_than_drawn(metadata.size, record):
            notice(
                f"{label} was enlarged after it was drawn, and --from leaves that out. Repeat it with sdcli upscale."
            )
        earlier = cls(record, label)
        controls = _saved_controls(record, asked, saved)
        left_open = {name: value for name, value in saved.items() if name in controls or not _is_implied(name, record)}
        settings = earlier._for_command({**left_open, **asked}) | earlier._prompts(asked)
        return cls(replace(record, settings=settings), label, not_overruled(left_open, settings))

    def with_files(
        self,
        recall: Callable[..., dict[str, Any]],
        asked: Mapping[str, Any],
        loading: Mapping[str, Any],
        saved: Mapping[str, Any],
    ) -> tuple[Self, dict[str, Any]]:
        """Looks for the picture's files. Also gives the model's options: `loading`, over the picture's, over `saved`."""
        record, roles = self.record, {source.role for source in self.record.sources}
        absent = settings_of(ModelSettings).keys() - roles if "model" in roles else set()
        usual = {name: value for name, value in saved.items() if name not in absent} | {**record.model_options}
        given = {**self.saved, **asked}
        idle = [role for role, picture in _NEEDED_PICTURE.items() if picture not in given]
        sources = [source for source in record.sources if source.role not in (*asked, *loading, *idle)]
        prompts = {name: record.settings.get(name) for name in ("prompt", "hires_prompt") if name not in asked}
        prompts = {name: text for name, text in prompts.items() if text}
        found = recall(sources, prompts, usual | {**loading}) if sources else {}
        settings = {**record.settings} | {name: found.pop(name) for name in [*found] if name in SETTINGS}
        return replace(self, record=replace(record, settings=settings)), usual | found | {**loading}

    @property
    def defaults(self) -> dict[str, Any]:
        return {**self.saved, **self.record.settings}

    def request(self, asked: Mapping[str, Any]) -> Request:
        """The picture's settings under those that were asked for. Another sampler brings its own default schedule."""
        settings = dict(self.record.settings)
        sampler = settings.get("sampler")
        if not self._chose_schedule and checked("sampler", asked.get("sampler", sampler)) != sampler:
            settings.pop("scheduler", None)
        defaults, asked = {**self.saved, **settings}, dict(asked)
        for network, strength in STRENGTH_OF.items():
            given = defaults | asked
            if asked.get(strength) in (0, [0], (0,)) and not (given.get(network) or given.get(PICTURE_OF[network])):
                del asked[strength]  # it goes without
            else:
                self._require(network, given)
        return request_from(asked, defaults)

    def checked(self, engine: "Engine | RemoteEngine", request: Request, asked: Mapping[str, Any]) -> Request:
        """Compares the files with the picture's, and reads its settings as they apply to this model."""
        if not self.label:
            return request
        if self.record.origin == "webui" and engine.model.family.name != "sd1" and "clip_skip" not in asked:
            request = replace(request, clip_skip=None)  # webui writes it for every family, and applies it to one
        by_default = replace(request, scheduler=None)
        later = engine.record(by_default, hashes=any(source.hash for source in self.record.sources))
        if not self._chose_schedule and "scheduler" not in asked and later.settings["scheduler"] == request.scheduler:
            request = by_default  # so that the new picture does not call it chosen either
        for source in self.record.sources:
            self._compare(source, later, asked)
        return request

    @property
    def _chose_schedule(self) -> bool:
        """Where the record does not say, a schedule counts as chosen unless it is the sampler's default."""
        settings, chose = self.record.settings, self.record.chose_schedule
        usual = usual_scheduler(settings["sampler"].split()[0], zero_snr=False) if settings.get("sampler") else None
        return settings.get("scheduler") != usual if chose is None else chose

    @property
    def _lacks_tags(self) -> bool:
        """Some tools list LoRAs beside the prompt."""
        prompts = (self.record.settings.get(name) or "" for name in ("prompt", "hires_prompt"))
        names = {tag.name for prompt in prompts for tag in lora_tags(prompt)}
        return len(names) < sum(source.role == "lora" for source in self.record.sources)

    def _for_command(self, asked: Mapping[str, Any]) -> dict[str, Any]:
        """A record names no input picture, but has the settings that need one."""
        settings = dict(self.record.settings)
        needed = {SETTINGS[name].needs for name in settings if not SETTINGS[name].has_effect(settings)} - asked.keys()
        absent = [name for name, each in SETTINGS.items() if name in needed and each.names == "picture"]
        if "init_img" in absent:
            notice(f"{self.label} was repainted from another picture. To repeat it, use img2img with --from and -i.")
            return {name: value for name, value in settings.items() if SETTINGS[name].title != "Input"}
        if absent:
            flag = SETTINGS[absent[0]].flag
            raise RequestError(f"{self.label} was made with {flag}, a picture that it does not hold. Give it too.")
        if "init_img" in asked and "strength" not in settings:  # its size and second pass were those of txt2img
            settings |= {"width": None, "height": None, "hires": False}
        return settings

    def _require(self, network: str, given: Mapping[str, Any]) -> None:
        """The picture's ControlNets or its IP-Adapter, with their pictures."""
        used = [str(source) for source in self.record.sources if source.role == network]
        here = given.get(network) or []
        flag, picture, strength = (SETTINGS[name].flag for name in (network, PICTURE_OF[network], STRENGTH_OF[network]))
        if used and not given.get(PICTURE_OF[network]):
            remedy = f"It does not hold the picture for that. Give {picture}"
        elif len(used) > (1 if isinstance(here, str) else len(here)):
            remedy = f"Give each with {flag}, or their folder with --models-dir"
        else:
            return
        raise FileError(f"{self.label} was made with {' and '.join(used)}. {remedy}, or go without by {strength} 0.")

    def _prompts(self, asked: Mapping[str, Any]) -> dict[str, str]:
        from sdcli.models.tokenizer import is_changed_by_cleaning

        prompts = {name: self.record.settings.get(name, "") for name in ("prompt", "negative_prompt")}
        if own := self.record.settings.get("hires_prompt"):
            prompts["hires_prompt"] = own
        kept = {name: text for name, text in prompts.items() if name not in asked}
        if self.record.origin == "sdcli 0.1.0":
            for name, text in kept.items():
                if is_changed_by_cleaning(text):
                    notice(
                        f"The {name.replace('_', ' ')} of {self.label} now reads differently: sdcli 0.1.0 took its "
                        "curly quotes, full-width marks or HTML entities as other tokens."
                    )
            if names := newly_syntax(kept.get("prompt", ""), kept.get("negative_prompt", "")):
                notice(
                    f"A prompt of {self.label} now reads differently: sdcli 0.1.0 took its {' and '.join(names)} as "
                    r"text. For the same picture, give it again with and for AND, \{ for { and \__ for __."
                )
        elif self.record.origin != "sdcli":  # other tools record the result of wildcards, so what is left was text
            kept = {name: with_plain_braces(text) for name, text in kept.items()}
        # A space unmakes a tag, and leaves its tokens as they are.
        as_text, tags = re.subn("(?i)<(?=(lora|lyco|hypernet):)", "< ", kept.get("negative_prompt", ""))
        if tags:
            notice("As in webui, the LoRA in the negative prompt is not applied, and its tag is read as text.")
            kept["negative_prompt"] = as_text
        return kept

    def _compare(self, source: Source, later: Record, asked: Mapping[str, Any]) -> None:
        rivals = [other for other in later.sources if other.role == source.role]
        if any(map(source.is_same_file, rivals)):
            return
        if source.role in _NEEDED_PICTURE and not rivals:  # it was turned off
            return
        if source.role in SETTINGS and not rivals:  # an upscaler
            if source.role not in asked and (source.role in later.settings or not SETTINGS[source.role].needs):
                flag, words = SETTINGS[source.role].flag, SETTINGS[source.role].words
                raise FileError(
                    f"{self.label} was made with the upscaler {source}. Give it with {flag}, or its folder with "
                    f"--models-dir, or go without by {flag}={words[-1] if words else repr('')}."
                )
            return
        if source.name.casefold() not in (other.name.casefold() for other in rivals):
            if source.role == "embedding" and any(_has_word(text, source.name) for text in _encoded(later.settings)):
                raise FileError(
                    f"{self.label} was made with the embedding {source}, which is not here. "
                    "Give its folder with --embd-dir, or prompts without it."
                )
            if source.role == "lora" and "prompt" not in asked and self._lacks_tags:
                raise FileError(
                    f"{self.label} was made with the LoRA {source}, and its prompt has no tag for it. "
                    "Give the prompt with -p: with <lora:FILE:WEIGHT> in it, or as it is to go without."
                )
        used = ", ".join(map(str, rivals)) or "none"
        notice(f"The {source.role} differs: that picture used {source}, and this run {used}.")


def _is_implied(name: str, record: Record) -> bool:
    """Whether a picture that does not state this setting was made at its default."""
    setting = SETTINGS[name]
    if setting.title == "Input" or not (setting.recorded or setting.names):
        return False
    if setting.needs and setting.names != "picture":  # the command line may switch on what the picture lacks
        return bool(record.settings.get(setting.needs))
    if record.origin.startswith("sdcli") or setting.names or name in {each.needs for each in SETTINGS.values()}:
        return True
    is_with_sampler = name in ("scheduler", "eta") and "sampler" in record.settings
    return is_with_sampler or (setting.webui is not None and setting.webui.implied is not None)


def _is_larger_than_drawn(size: tuple[int, int], record: Record) -> bool:
    """False where the drawn size follows from an input picture or an upscaler."""
    settings = record.settings
    width, height = settings.get("width"), settings.get("height")
    if not (width and height) or "strength" in settings or any(each.role == "upscale_model" for each in record.sources):
        return False
    scale = settings.get("hires_scale", SETTINGS["hires_scale"].default) if settings.get("hires") else 1
    wide, high = (settings.get(name) or 0 for name in ("hires_width", "hires_height"))
    scale = max(wide / width, high / height) or scale
    return bool(max(size) > round(scale * max(width, height)))


def _metadata(source: Path, label: str) -> "Metadata":
    from sdcli.pictures.metadata import metadata_from, read_metadata
    from sdcli.pictures.reading import is_picture

    path = Path(expanduser(source))
    if is_picture(path):
        return read_metadata(path)
    with failing_as("read", label), sys.stdin.buffer if str(source) == PIPE else path.open("rb") as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise FileError(
            f"{label} is larger than {_MAX_BYTES >> 20} MiB. --from takes a picture, or its settings as text."
        )
    return metadata_from(data, label)


def _saved_controls(record: Record, asked: Mapping[str, Any], saved: Mapping[str, Any]) -> set[str]:
    """A saved network and its picture serve if the record has such a network, or if a picture for one is asked for."""
    roles = {source.role for source in record.sources}
    pairs = [pair for pair in PICTURE_OF.items() if pair[1] in asked or (pair[0] in roles and pair[1] in saved)]
    return {name for pair in pairs for name in pair}


def _encoded(settings: Mapping[str, Any]) -> Iterator[str]:
    yield from (settings["prompt"], settings.get("hires_prompt") or "")
    if settings["cfg_scale"] != 1:
        yield settings["negative_prompt"]


def _has_word(text: str, word: str) -> bool:
    return bool(re.search(rf"(?i)(?<!\w){re.escape(word)}(?!\w)", text))
