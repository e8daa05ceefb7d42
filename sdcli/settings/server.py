from dataclasses import dataclass
from typing import Annotated

from sdcli.errors import RequestError
from sdcli.settings.declare import Group, Setting


@dataclass(frozen=True, kw_only=True)
class KeySettings(Group):
    title = "Server"

    api_key: Annotated[
        str | None,
        Setting(
            "The server's key, which clients send as Basic or Bearer.",
            env="SDCLI_API_KEY",
            secret=True,
            typer={"metavar": "KEY"},
        ),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.api_key is not None and not (self.api_key.strip() and self.api_key.isprintable()):
            raise RequestError("--api-key is empty, or holds control characters.")


@dataclass(frozen=True, kw_only=True)
class ClientSettings(KeySettings):
    title = "Server"

    server: Annotated[
        str | None,
        Setting('Let this sdcli serve do the work; "" does it here.', env="SDCLI_SERVER", typer={"metavar": "URL"}),
    ] = None


@dataclass(frozen=True, kw_only=True)
class ListenSettings(KeySettings):
    title = "Server"

    host: Annotated[str, Setting("The address to listen on. Any but the loopback needs a key.")] = "127.0.0.1"
    port: Annotated[int, Setting("0 takes a free one.", range=(0, 65535))] = 7860
    no_auth: Annotated[bool, Setting("Let anyone who reaches that address in, with no key.", ["--no-auth"])] = False
    allow_host: Annotated[
        tuple[str, ...], Setting("Another name by which clients reach this server.", typer={"metavar": "NAME"})
    ] = ()
