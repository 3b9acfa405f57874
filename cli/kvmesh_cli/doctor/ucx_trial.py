"""A program that starts UCX on loopback, as a node would, and fails if it cannot."""

import asyncio

from kvmesh_node.transfer.agent import Agent
from kvmesh_node.transfer.fabric import configure_ucx


async def _start_and_stop() -> None:
    configure_ucx(["lo"])
    agent = Agent()
    await agent.build()
    await agent.destroy()


if __name__ == "__main__":
    asyncio.run(_start_and_stop())
