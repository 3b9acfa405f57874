"""kvmesh's errors, and the gRPC status of each."""

import grpc


class Error(Exception):
    """The base of all kvmesh errors."""

    status = grpc.StatusCode.INTERNAL


class InvalidRequest(Error):
    """The caller made a mistake. Nothing was changed."""

    status = grpc.StatusCode.INVALID_ARGUMENT


class NotFound(Error):
    """The job, engine or model that was named does not exist."""

    status = grpc.StatusCode.NOT_FOUND


class Unavailable(Error):
    """A server cannot be reached, or cannot do this now."""

    status = grpc.StatusCode.UNAVAILABLE


_BY_CODE: dict[int, type[Error]] = {
    **{kind.status.value[0]: kind for kind in (InvalidRequest, NotFound, Unavailable)},
    grpc.StatusCode.DEADLINE_EXCEEDED.value[0]: Unavailable,
    grpc.StatusCode.CANCELLED.value[0]: Unavailable,
    grpc.StatusCode.RESOURCE_EXHAUSTED.value[0]: InvalidRequest,
    grpc.StatusCode.PERMISSION_DENIED.value[0]: InvalidRequest,
}


def code_of(error: Error) -> int:
    """The number of an error's gRPC status."""
    return error.status.value[0]


def from_code(code: int, message: str) -> Error:
    """The error that a numbered gRPC status stands for."""
    return _BY_CODE.get(code, Error)(message)


def from_rpc(error: grpc.RpcError) -> Error:
    """The error that a failed call stands for."""
    return from_code(error.code().value[0], error.details() or error.code().name)
