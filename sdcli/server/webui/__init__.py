"""The API of AUTOMATIC1111's webui, as front ends use it."""
