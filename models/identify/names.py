"""Between the naming schemes of files and our canonical names.

A canonical name is a network ("unet", "vae", "text", "text2"), then diffusers' name for the tensor. Single files use
the names of the original LDM code, and OpenCLIP's for some text encoders.
"""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from functools import cached_property
from itertools import count

from sdcli.models.families import Family

_PREFIXES = {  # the first match wins; each network's usual prefix comes first
    "model.diffusion_model.": "unet", "diffusion_model.": "unet", "unet.": "unet",
    "first_stage_model.": "vae", "vae.": "vae",
    "conditioner.embedders.1.model.": "text2", "cond_stage_model.1.transformer.": "text2", "te.1.": "text2",
    "text_encoders.clip_g.transformer.": "text2", "text2.": "text2",
    "conditioner.embedders.0.model.": "text", "conditioner.embedders.0.transformer.": "text",
    "cond_stage_model.model.": "text", "cond_stage_model.transformer.": "text", "te.": "text",
    "text_encoders.clip_l.transformer.": "text", "text.": "text",
}  # fmt: skip
_BARE = {  # a file that holds one network may have no prefix
    "unet": r"(?:input|output|down|up)_blocks|mid(?:dle)?_block|(?:time|add)_embed(?:ding)?|label_emb|out|conv_\w+",
    "text": r"text_model|text_projection|embeddings|final_layer_norm|encoder\.layers\.\d+\.(?:self_attn|mlp|layer_\w+)",
    "vae": r"encoder|decoder|(?:post_)?quant_conv",
}
_PREFIX = re.compile("|".join(map(re.escape, _PREFIXES)))
_BARE_ROOT = re.compile("|".join(rf"(?P<{network}>{roots})\." for network, roots in _BARE.items()))
_JUNK = re.compile(r"(?:loss|model_ema)\..*|(?:.*\.)?(?:position_ids|logit_scale|attn_mask)")


class Renaming:
    """Replaces whole dotted words, in either direction. Where several map to one, `reverse` gives the last."""

    def __init__(self, pairs: Mapping[str, str]) -> None:
        self.pairs = pairs
        self._pattern = re.compile(rf"(?<![^.])(?:{'|'.join(map(re.escape, pairs))})(?![^.])")

    def __call__(self, name: str) -> str:
        return self._pattern.sub(lambda match: self.pairs[match[0]], name)

    @cached_property
    def reverse(self) -> "Renaming":
        return Renaming({new: old for old, new in self.pairs.items()})


_UNET = Renaming({
    "input_blocks.0.0": "conv_in", "out.0": "conv_norm_out", "out.2": "conv_out",
    "time_embed.0": "time_embedding.linear_1", "time_embed.2": "time_embedding.linear_2",
    "label_emb.0.0": "add_embedding.linear_1", "label_emb.0.2": "add_embedding.linear_2",
    "middle_block.0": "mid_block.resnets.0", "middle_block.1": "mid_block.attentions.0",
    "middle_block.2": "mid_block.resnets.1",
})  # fmt: skip
_RES_BLOCK = Renaming({
    "in_layers.0": "norm1", "in_layers.2": "conv1", "emb_layers.1": "time_emb_proj",
    "out_layers.0": "norm2", "out_layers.3": "conv2", "skip_connection": "conv_shortcut",
})  # fmt: skip
_VAE = Renaming({
    "query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0",  # diffusers' old names
    "q": "to_q", "k": "to_k", "v": "to_v", "proj_out": "to_out.0", "norm": "group_norm",
    "mid.block_1": "mid_block.resnets.0", "mid.attn_1": "mid_block.attentions.0", "mid.block_2": "mid_block.resnets.1",
    "block": "resnets", "nin_shortcut": "conv_shortcut", "norm_out": "conv_norm_out",
    "downsample": "downsamplers.0", "upsample": "upsamplers.0",
    **{f"down.{level}": f"down_blocks.{level}" for level in range(4)},
    **{f"up.{level}": f"up_blocks.{3 - level}" for level in range(4)},
})  # fmt: skip
_OPEN_CLIP = Renaming({
    "transformer.resblocks": "encoder.layers", "ln_1": "layer_norm1", "ln_2": "layer_norm2", "attn": "self_attn",
    "in_proj_weight": "in_proj.weight", "in_proj_bias": "in_proj.bias", "c_fc": "fc1", "c_proj": "fc2",
    "ln_final": "final_layer_norm", "positional_embedding": "embeddings.position_embedding.weight",
    "embeddings.token_embedding": "embeddings.token_embedding", "token_embedding": "embeddings.token_embedding",
})  # fmt: skip

_LDM_BLOCK = re.compile(r"(?P<block>(?P<side>input|output)_blocks\.(?P<number>\d{1,2})\.(?P<index>\d))\.(?P<rest>.+)")
_BLOCK = re.compile(r"(?P<side>down|up)_blocks\.(?P<level>\d\d?)\.(?P<kind>\w+)\.(?P<index>\d\d?)\.(?P<rest>.+)")
_BLOCK_KINDS = {
    **dict.fromkeys(["in_layers", "emb_layers", "out_layers", "skip_connection"], "resnets"),
    **dict.fromkeys(["norm", "proj_in", "transformer_blocks", "proj_out"], "attentions"),
    "op": "downsamplers",
    "conv": "upsamplers",
}


def network_of(name: str) -> str:
    return name.partition(".")[0]


def canonical_names(names: Iterable[str]) -> dict[str, str]:
    """The canonical name of each tensor that belongs to a network. Markers and junk are left out."""
    parts = _networks(names)
    blocks = _number_blocks(parts["unet"].values())
    canonical = {name: "unet." + _unet_name(rest, blocks) for name, rest in parts["unet"].items()}
    canonical |= {name: "vae." + _VAE(rest) for name, rest in parts["vae"].items()}
    for text in ("text", "text2"):
        canonical |= {name: f"{text}.{_OPEN_CLIP(r.removeprefix('text_model.'))}" for name, r in parts[text].items()}
    return canonical


def _networks(names: Iterable[str]) -> dict[str, dict[str, str]]:
    """Each network's names, and the same without their prefix.

    Merging tools leave second copies of a network under other prefixes. The one with the most tensors wins.
    """
    copies: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for name in names:
        if found := _PREFIX.match(name):
            network, prefix = _PREFIXES[found[0]], found[0]
        elif found := _BARE_ROOT.match(name):
            network, prefix = str(found.lastgroup), ""
        else:
            continue
        if not _JUNK.fullmatch(rest := name.removeprefix(prefix)):
            copies[network, prefix][name] = rest
    return {
        network: max((copies[network, prefix] for prefix in (*_PREFIXES, "")), key=len)
        for network in _PREFIXES.values()
    }


def _number_blocks(names: Iterable[str]) -> dict[str, str]:
    """From "input_blocks.4.1" to "down_blocks.1.attentions.0", by order and content: pruned models leave gaps."""
    found = {}
    for match in filter(None, map(_LDM_BLOCK.match, names)):
        if kind := _BLOCK_KINDS.get(match["rest"].partition(".")[0]):
            found[match["side"], int(match["number"]), int(match["index"])] = match["block"], kind
    blocks = {}
    for side, direction in (("input", "down"), ("output", "up")):
        level, index = 0, -1
        for block, kind in (found[place] for place in sorted(found) if place[0] == side):
            if kind.endswith("samplers"):
                blocks[block] = f"{direction}_blocks.{level}.{kind}.0"
                level, index = level + 1, -1
            else:
                index += kind == "resnets"
                blocks[block] = f"{direction}_blocks.{level}.{kind}.{index}"
    return blocks


def _unet_name(name: str, blocks: Mapping[str, str]) -> str:
    if (match := _LDM_BLOCK.match(name)) and match["block"] in blocks:
        return _RES_BLOCK(f"{blocks[match['block']]}.{match['rest']}".replace(".op.", ".conv."))
    return _RES_BLOCK(_UNET(name)).replace("time_embed.cond_proj", "time_embedding.cond_proj")


def single_file_name(name: str, family: Family, present: Container[str]) -> str:
    """What a tensor is called in a single file. OpenCLIP's q, k and v share one name, as they share one tensor."""
    network, _, rest = name.partition(".")
    if network == "unet":
        return "model.diffusion_model." + ldm_unet_name(rest, present)
    if network == "vae":
        return "first_stage_model." + _VAE.reverse(rest)
    role = next(role for role in family.text if role.name == network)
    if role.open_clip:
        rest = _OPEN_CLIP.reverse(re.sub(r"\b[qkv]_proj\b", "in_proj", rest))
        rest = rest.replace("text_projection.weight", "text_projection")
    return role.prefix + rest


def ldm_unet_name(name: str, present: Container[str]) -> str:
    """Blocks are numbered three to a level, as in SD 1.5, even where a pruned model has fewer."""
    if ".resnets." in name:
        name = _RES_BLOCK.reverse(name)
    if not (match := _BLOCK.match(name)):
        return _UNET.reverse(name)
    side, kind, rest, level = match["side"], match["kind"], match["rest"], int(match["level"])
    stride = next(n for n in count(3) if f"unet.up_blocks.0.resnets.{n}.conv1.weight" not in present)
    if kind == "downsamplers":
        return f"input_blocks.{stride * (level + 1)}.0.{rest.replace('conv', 'op')}"
    if kind == "upsamplers":  # it follows the block's transformer, except in the first level of pruned models
        transformer = f"unet.up_blocks.{level}.attentions.{0 if level else stride - 1}.norm.weight" in present
        return f"output_blocks.{stride * (level + 1) - 1}.{1 + transformer}.{rest}"
    number = stride * level + int(match["index"])
    block = f"input_blocks.{number + 1}" if side == "down" else f"output_blocks.{number}"
    return f"{block}.{int(kind == 'attentions')}.{rest}"
