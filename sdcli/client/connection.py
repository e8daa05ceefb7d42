"""HTTP to the routes of `sdcli/server/commands.py`. Proxies and redirects are not followed, since the key would go too."""

import base64
import http.client
import io
import json
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from sdcli.errors import FileError, RequestError
from sdcli.files import failing_as
from sdcli.kernels.errors import Error
from sdcli.settings.declare import EncodedPicture, InputPicture

_CONNECT_SECONDS = 10
_MAX_PICTURE_BYTES = 47 << 20  # in base64, the server's limit for a body


class ServerError(Error):
    """The server cannot be reached, or its work failed."""


class Server:
    def __init__(self, url: str, key: str | None) -> None:
        try:
            self._url = urlsplit(url if "://" in url else f"http://{url}")
            is_valid = self._url.scheme in ("http", "https") and self._url.hostname and self._url.port != 0
        except ValueError:
            is_valid = False
        if not is_valid or "@" in url or not (url.isascii() and url.isprintable()) or " " in url:
            raise RequestError("--server takes a URL such as http://127.0.0.1:7860, and its key goes in --api-key.")
        self._headers: dict[str, str | bytes] = {"Content-Type": "application/json"}
        if key:
            self._headers["Authorization"] = f"Bearer {key}".encode()

    def ask(self, route: str, body: Mapping[str, Any]) -> Any:
        [answer] = self.follow(route, body)
        return answer

    def follow(self, route: str, body: Mapping[str, Any]) -> Iterator[Any]:
        """Each line of the answer. Hanging up makes the server drop the work."""
        url = self._url
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        data = json.dumps(body, default=_in_base64).encode()
        try:
            with closing(kind(url.netloc, timeout=_CONNECT_SECONDS)) as connection:
                connection.request("POST", f"{url.path.rstrip('/')}/sdcli/v1/{route}", data, self._headers)
                connection.sock.settimeout(None)  # a queue or a large picture takes any time
                response = connection.getresponse()
                if response.status in (404, 405) or "json" not in response.getheader("Content-Type", ""):
                    raise ServerError(f"{url.geturl()} is not an sdcli server: it answered {response.status}.")
                for line in map(json.loads, response):
                    if "error" in line:
                        advice = " Give it with --api-key or SDCLI_API_KEY." * (response.status == 401)
                        kind_of_error = RequestError if line["error"] == "RequestError" else ServerError
                        raise kind_of_error(f"{line.get('detail')}{advice}")
                    yield line
        except ConnectionRefusedError:
            raise ServerError(f'Nothing listens at {url.geturl()}. Start sdcli serve, or give --server "".') from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = getattr(error, "strerror", None) or type(error).__name__
            raise ServerError(f"The connection to {url.geturl()} failed: {cause}.") from None


def _in_base64(picture: InputPicture) -> str:
    """A file goes as it is, so that the server reads it as a local run would."""
    if isinstance(picture, EncodedPicture):
        data = picture.data
    elif isinstance(picture, Path):
        with failing_as("read the picture", picture), picture.open("rb") as file:
            data = file.read(_MAX_PICTURE_BYTES + 1)
    else:
        image, saved = picture, io.BytesIO()
        image.save(
            saved, "PNG" if image.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16") else "TIFF", exif=image.getexif()
        )
        data = saved.getvalue()
    if len(data) > _MAX_PICTURE_BYTES:
        raise FileError(f"A picture for --server may have {_MAX_PICTURE_BYTES >> 20} MiB, and one of these has more.")
    return base64.b64encode(data).decode()
