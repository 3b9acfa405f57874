"""The one interceptor: it checks who is calling, and turns errors into statuses."""

import inspect
import logging
from collections.abc import Set
from contextlib import aclosing
from typing import Any, Literal, TypeAlias

import grpc
from google.protobuf.message import DecodeError

from kvmesh_api.channels import ANSWERED
from kvmesh_api.errors import Error
from kvmesh_api.tls import IDENTITIES, Identity, identities_among

log = logging.getLogger(__name__)

Caller: TypeAlias = Identity | Literal["socket"]
Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"
Handler: TypeAlias = "grpc.RpcMethodHandler[Any, Any]"

# A message travels percent-encoded in a header, and clients drop headers of over 8 KiB.
_MAX_DETAILS_BYTES = 2500
_HANDLER_OF = {
    (False, False): grpc.unary_unary_rpc_method_handler,
    (False, True): grpc.unary_stream_rpc_method_handler,
    (True, False): grpc.stream_unary_rpc_method_handler,
    (True, True): grpc.stream_stream_rpc_method_handler,
}


def guarded(name: str, handler: Handler, allowed: Set[Caller]) -> Handler:
    """Wrap a method's handler. This runs once for each call, and not for each message of a stream."""
    method: Any = handler.unary_unary or handler.unary_stream or handler.stream_unary or handler.stream_stream
    parse: Any = handler.request_deserializer

    async def call(request: Any, context: Context) -> Any:
        if not (callers := _callers(context)) & allowed:
            await _refuse(context, grpc.StatusCode.PERMISSION_DENIED, _denial(name, callers, allowed))
        try:
            result = method(request if handler.request_streaming else parse(request), context)
            if not inspect.isasyncgen(result):
                return await result
            # gRPC would leave a cancelled generator, and whatever it holds, to the garbage collector.
            async with aclosing(result):
                async for response in result:
                    await context.write(response)
        except Error as error:
            await _refuse(context, error.status, str(error))
        except DecodeError as error:
            await _refuse(context, grpc.StatusCode.INVALID_ARGUMENT, f"the request is malformed: {error}")
        except NotImplementedError:
            await _refuse(context, grpc.StatusCode.UNIMPLEMENTED, f"this server does not answer {name}")
        except grpc.aio.BaseError:
            raise
        except Exception:
            if not context.done():
                log.exception("%s crashed", name)
                await _refuse(context, grpc.StatusCode.INTERNAL, f"{name} failed; the server's log has the cause")

    make: Any = _HANDLER_OF[handler.request_streaming, handler.response_streaming]
    wrapped: Handler = make(call, parse if handler.request_streaming else None, handler.response_serializer)
    return wrapped


def _callers(context: Context) -> Set[Caller]:
    if context.peer().startswith("unix:"):
        return {"socket"}
    proof = context.auth_context()
    if b"ssl" in proof.get("transport_security_type", ()):
        return identities_among(
            name.decode(errors="replace") for name in proof.get("x509_subject_alternative_name", ())
        )
    # A server listens in plaintext only on loopback, where it cannot tell roles apart.
    return set(IDENTITIES)


def _denial(name: str, callers: Set[Caller], allowed: Set[Caller]) -> str:
    def spell(these: Set[Caller]) -> str:
        return " or ".join("the node's socket" if one == "socket" else f"the {one} role" for one in sorted(these))

    who = "a network caller" if len(callers) == len(IDENTITIES) else spell(callers) or "a certificate with no role"
    return f"{name} is not open to {who}; it needs {spell(allowed) or 'another server'}"


async def _refuse(context: Context, code: grpc.StatusCode, details: str) -> None:
    shortened = details.encode(errors="replace")[:_MAX_DETAILS_BYTES].decode(errors="ignore")
    await context.abort(code, shortened, trailing_metadata=((ANSWERED, "1"),))
