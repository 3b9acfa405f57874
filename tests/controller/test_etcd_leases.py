import asyncio

from aetcd import rpc

from kvmesh_controller.racing import until_first
from kvmesh_controller.store import etcd_leases
from kvmesh_controller.store.etcd_link import EtcdLink

NODES, CALLERS = 128, 32


def test_renewals_do_not_queue_one_by_one_behind_a_busy_replicas_other_calls(cluster, monkeypatch):
    """Other calls are the clock here, so the machine's speed does not matter."""
    monkeypatch.setattr(etcd_leases, "_RENEW_DEADLINE_S", 60)
    [etcd], calls = cluster.etcd(), 0

    async def keep_calling(link):
        nonlocal calls
        while True:
            await link.call(link.kv.Range, rpc.RangeRequest(key=b"any", serializable=True), 60)
            calls += 1

    async def renew_all(leases, granted):
        assert await asyncio.gather(*map(leases.renew, granted)) == [False] + [True] * (NODES - 1)

    async def main():
        link = EtcdLink([etcd.address], None, "/kvmesh")
        leases = etcd_leases.EtcdLeases(link)
        granted = await asyncio.gather(*(leases.grant() for _ in range(NODES)))
        await leases.revoke(granted[0])
        await until_first(renew_all(leases, granted), leases.run(), *(keep_calling(link) for _ in range(CALLERS)))
        await link.close()

    asyncio.run(main())
    assert 0 < calls < 10 * CALLERS  # about 4 each, and 20 if renewals shared one stream
