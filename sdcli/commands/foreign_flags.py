"""Answers to the flags of stable-diffusion.cpp that a command does not have."""

from collections.abc import Iterable

_OTHER_MODELS = """
    --t5xxl --llm --llm_vision --qwen2vl --qwen2vl_vision --high-noise-diffusion-model --uncond-diffusion-model
    --embeddings-connectors --vae-format --audio-vae --chroma-t5-mask-pad --chroma-disable-dit-mask
    --chroma-enable-t5-mask --qwen-image-zero-cond-t --end-img --control-video --video-frames --fps --guidance
    --slg-scale --skip-layers --skip-layer-start --skip-layer-end --flow-shift --moe-boundary --vace-strength
    --temporal-tiling -r --ref-image --increase-ref-index --disable-auto-resize-ref-image --high-noise-steps
    --high-noise-cfg-scale --high-noise-img-cfg-scale --high-noise-guidance --high-noise-slg-scale --high-noise-eta
    --high-noise-skip-layers --high-noise-skip-layer-start --high-noise-skip-layer-end --high-noise-sampling-method
"""
_MISSING = """
    --clip_l --clip_g --taesd --tae --taesd-preview-only --photo-maker --pm-id-images-dir
    --pm-id-embed-path --pm-style-strength --tensor-type-rules --sigmas --hires-sigmas --sampler-rng --timestep-shift
    --img-cfg-scale --extra-sample-args --circularx --circulary --cache-mode --cache-option --cache-preset --scm-mask
    --scm-policy --upscale-repeats --hires-upscalers-dir --preview-noisy --preview-interval --output-begin-idx
    --convert-name --color --list-devices
"""
_MEMORY = """
    --vae-tiling --vae-tile-size --vae-tile-overlap --vae-relative-tile-size --extra-tiling-args --upscale-tile-size
    --hires-upscale-tile-size --offload-to-cpu --stream-layers --auto-fit --clip-on-cpu --vae-on-cpu --control-net-cpu
    --params-backend
"""
_ANSWERS = {
    "--fa --diffusion-fa --mmap --force-sdxl-vae-conv-scale --eager-load": "is always on. Leave it out.",
    "--diffusion-conv-direct --vae-conv-direct": "is always on, for the layers where it is faster. Leave it out.",
    _MEMORY: "is not needed: planning for the free memory, or for --max-vram, is always on.",
    "--lora-apply-mode": "is not supported: LoRAs are always applied as the weights load.",
    "-v --verbose": "is always on: each run ends with its times and memory.",
    "-t --threads": "is not supported. On the CPU, set OMP_NUM_THREADS.",
    "-M --mode": "is not supported: the mode is a command here, such as txt2img or convert.",
    "-i --init-img --strength --mask": "is not supported by this command. Use img2img.",
    "--backend": "is not supported. Use --device.",
    "--disable-image-metadata": "is not supported. Use --no-metadata.",
    "--prompt-file": "is not supported. Use -p - and give the prompt on standard input.",
    "--negative-prompt-file": "is not supported. Use -n.",
    "--preview-path": "is not supported. Use --preview FILE.",
    _OTHER_MODELS: "is not supported: sdcli runs only SD 1.x, SD 2.x and SDXL.",
    _MISSING: "is not supported by this command.",
}
ANSWERS = {flag: text for flags, text in _ANSWERS.items() for flag in flags.split()}


def answer(refused: str, words: Iterable[str]) -> str | None:
    """If the parser refused one of these flags: a line for each that was typed, so that one edit mends the command."""
    if refused not in ANSWERS:
        return None
    flags = [flag for flag in dict.fromkeys([refused, *words]) if flag in ANSWERS]
    return "\n".join(f"stable-diffusion.cpp's {flag} {ANSWERS[flag]}" for flag in flags)
