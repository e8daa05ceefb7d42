"""`sdcli serve`: one worker on the device, behind webui's API, OpenAI's, and a route for our own commands."""
