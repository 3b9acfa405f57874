"""Which headers pass through the gateway."""

from multidict import CIMultiDict, CIMultiDictProxy

Headers = CIMultiDict[str]

_ONE_HOP = (
    "Connection",
    "Keep-Alive",
    "Proxy-Authenticate",
    "Proxy-Authorization",
    "Proxy-Connection",
    "TE",
    "Trailer",
    "Transfer-Encoding",
    "Upgrade",
)
_OF_THE_CALLERS_BODY = ("Content-Encoding", "Content-Length", "Expect")


def for_engine(received: CIMultiDictProxy[str], caller: str | None) -> Headers:
    headers = _without(received, "Host", *_OF_THE_CALLERS_BODY)
    headers["Content-Type"] = "application/json"
    if caller:
        headers["X-Forwarded-For"] = ", ".join([*headers.getall("X-Forwarded-For", ()), caller])
    return headers


def for_caller(received: CIMultiDictProxy[str]) -> Headers:
    return _without(received)


def _without(received: CIMultiDictProxy[str], *names: str) -> Headers:
    headers = received.copy()
    for name in (*_ONE_HOP, *names, *",".join(received.getall("Connection", ())).split(",")):
        headers.popall(name.strip(), None)
    return headers
