"""What cannot be keyed or copied safely runs without the cache, and the log says why."""

from vllm.logger import init_logger

# vLLM prints only the loggers below its own.
logger = init_logger("vllm.kvmesh")


class Uncacheable(Exception):
    """The message is the reason."""


def explain(what: str, reason: object) -> None:
    logger.warning_once("kvmesh: %s runs uncached: %s", what, str(reason), scope="process")
