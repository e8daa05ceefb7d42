"""The facts about SD 1.x, SD 2.x and SDXL that cannot be read from tensor shapes."""

from dataclasses import dataclass

from sdcli.kernels.graph import Function
from sdcli.models.tokenizer import END


@dataclass(frozen=True)
class TextRole:
    """How a family uses one CLIP text encoder."""

    name: str  # the prefix of its tensors' canonical names
    prefix: str  # the prefix in single-file checkpoints
    open_clip: bool  # single files use OpenCLIP's names for it
    activation: Function
    pad_id: int
    skip: int  # the hidden state comes from this layer, counted from the end
    final_norm: bool
    pooled: bool = False


@dataclass(frozen=True)
class Family:
    name: str
    title: str
    size: int  # pixels a side
    latent_scale: float
    head_size: int | None  # None: eight heads, whatever the width
    text: tuple[TextRole, ...]
    zero_empty_negative: bool = False

    def heads(self, channels: int) -> int:
        return channels // self.head_size if self.head_size else 8


SD1 = Family(
    name="sd1",
    title="SD 1.x",
    size=512,
    latent_scale=0.18215,
    head_size=None,
    text=(TextRole("text", "cond_stage_model.transformer.text_model.", False, "quick_gelu", END, 1, True),),
)
SD2 = Family(
    name="sd2",
    title="SD 2.x",
    size=512,
    latent_scale=0.18215,
    head_size=64,
    text=(TextRole("text", "cond_stage_model.model.", True, "gelu", 0, 2, True),),
)
SDXL = Family(
    name="sdxl",
    title="SDXL",
    size=1024,
    latent_scale=0.13025,
    head_size=64,
    text=(
        TextRole("text", "conditioner.embedders.0.transformer.text_model.", False, "quick_gelu", END, 2, False),
        TextRole("text2", "conditioner.embedders.1.model.", True, "gelu", 0, 2, False, pooled=True),
    ),
    zero_empty_negative=True,
)
FAMILIES = {family.name: family for family in (SD1, SD2, SDXL)}
