from dataclasses import dataclass
from typing import Annotated, Literal

from sdcli.errors import RequestError
from sdcli.prompts.syntax import check
from sdcli.prompts.templates import has_wildcards
from sdcli.settings.declare import Group, Setting, Webui

NO_NEGATIVE_LORA = "A LoRA changes the whole model, so its tag belongs in the prompt, not the negative."


@dataclass(frozen=True, kw_only=True)
class PromptSettings(Group):
    title = "Prompt"

    prompt: Annotated[str, Setting("What to draw, in webui's syntax. - is standard input.", ["--prompt", "-p"])] = ""
    negative_prompt: Annotated[str, Setting("What to avoid.", ["--negative-prompt", "-n"])] = ""
    clip_skip: Annotated[
        int | None,
        Setting("The text encoder's layer, from the end.", range=(1, 32), unset=0, webui=Webui("Clip skip", implied=1)),
    ] = None
    emphasis: Annotated[
        Literal["original", "no_norm"],
        Setting(
            "no_norm applies (weights) without restoring the mean.",
            webui=Webui("Emphasis", {"Original": "original", "No norm": "no_norm"}, implied="original"),
        ),
    ] = "original"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not has_wildcards(self.prompt):  # or else it is checked once they are chosen
            check(self.prompt)
        if not has_wildcards(self.negative_prompt) and check(self.negative_prompt):
            raise RequestError(NO_NEGATIVE_LORA)
