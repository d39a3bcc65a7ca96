"""http(s) URLs. Their query and credentials go into each request, and never into a path."""

import dataclasses
import urllib.parse
from typing import Any

_AS_GIVEN = "%/:?@!$&'()*+,;=~[]"  # A signature covers the URL's own spelling.


@dataclasses.dataclass(frozen=True, eq=False)
class _Client:
    """Makes the session for one URL, and for the files beside it."""

    url: urllib.parse.SplitResult = dataclasses.field(repr=False)

    async def __call__(self, **options: Any) -> Any:
        import aiohttp
        import yarl

        own = self.url

        class Request(aiohttp.ClientRequest):
            def __init__(self, method: str, url: yarl.URL, **rest: Any) -> None:
                text, bare = str(url), urllib.parse.urlsplit(hide_secrets(own.geturl()))
                # A redirect says itself what its target needs.
                if "?" not in text and url.origin() == yarl.URL(bare.geturl()).origin():
                    text = own._replace(path=urllib.parse.urlsplit(text).path, fragment="").geturl()
                super().__init__(method, yarl.URL(_quote(text), encoded=True), **rest)

        return aiohttp.ClientSession(request_class=Request, **options)


def _quote(text: str) -> str:
    return urllib.parse.quote(text, safe=_AS_GIVEN)


def hide_secrets(text: str) -> str:
    """An http(s) URL without its user name, password and query. Other text stays as it is."""
    if not text.lower().startswith(("http://", "https://")):
        return text
    url = urllib.parse.urlsplit(text)
    return url._replace(netloc=url.netloc.rpartition("@")[2], query="", fragment="").geturl()


def split(text: str) -> tuple[str, dict[str, Any]]:
    """The URL without its secrets, and the options under which fsspec sends them."""
    options = {"get_client": _Client(urllib.parse.urlsplit(text)), "skip_instance_cache": True}
    return hide_secrets(text), options | {"encoded": True}
