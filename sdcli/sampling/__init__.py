"""From noise to a latent: noise sources, schedules, samplers and the guided denoiser."""
