"""The GPU path beside its baselines, through the public API and a real node; then the routes that it chooses among."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial

import numpy as np
import torch
from cuda.bindings import driver as cuda

import kvmesh
from benchmarks.compare.kvmesh_driver import Node
from benchmarks.compare.system import until
from benchmarks.report import Figure, publish
from benchmarks.workload import BLOCK_TOKENS, CHUNK_TOKENS, LLAMA_8B, Geometry, gbps, median_of, new_prompt, seconds
from kvmesh_api.v1.model_pb2 import GPU
from kvmesh_cli.local import LocalCluster
from kvmesh_ops.arena import Arena
from kvmesh_ops.gpu.copier import GpuCopier
from kvmesh_ops.mapping import Mapping
from kvmesh_ops.planes import planes_of

# About 1 GB each.
GEOMETRIES = (
    Geometry("4 KiB runs (8B, TP=8)", layers=32, heads=1, head_size=128, tokens=65536),
    Geometry("8 KiB runs (8B, TP=4)", layers=32, heads=2, head_size=128, tokens=32768),
    Geometry("32 KiB runs (8B)", layers=32, heads=8, head_size=128, tokens=8192),
    Geometry("2 MiB runs (8B, cross-layer)", layers=1, heads=512, head_size=128, tokens=8192, parts=1),
    Geometry("18 KiB runs (MLA)", layers=61, heads=1, head_size=576, tokens=16384, parts=1),
)


class Pages:
    """The workload's pages, made and checked on the GPU."""

    def __init__(self, geometry: Geometry) -> None:
        self.geometry, used = geometry, geometry.tokens // BLOCK_TOKENS
        make = partial(torch.randint, 1, 1 << 15, geometry.shape(2 * used), dtype=torch.int16, device="cuda")
        self.tensors = [make() for _ in range(geometry.layers)]
        self.sources, self.targets = np.random.default_rng(0).permutation(2 * used).reshape(2, -1).tolist()

    def rate(self, copy: Callable[[], object]) -> float:
        return gbps(self.geometry.size_bytes, median_of(lambda: _finished_s(copy)))

    def load_rate(self, load: Callable[[], object]) -> float:
        for tensor in self.tensors:
            tensor[:, self.targets] = 0
        rate = self.rate(load)
        assert all(torch.equal(tensor[:, self.targets], tensor[:, self.sources]) for tensor in self.tensors)
        return rate


def _finished_s(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    return seconds(lambda: (work(), torch.cuda.synchronize()))


def host_figures(node: Node, geometry: Geometry) -> Iterator[Figure]:
    pages, prompt = Pages(geometry), new_prompt(geometry.tokens)
    pinned = torch.empty(geometry.size_bytes, dtype=torch.uint8, pin_memory=True)
    flat = torch.empty_like(pinned, device="cuda")
    with node.engine(pages) as engine:  # type: ignore[arg-type]
        _wait_pinned()

        def store_s() -> float:
            node.clear_memory()
            return _finished_s(lambda: engine.store(prompt))

        rates = {"Store": gbps(geometry.size_bytes, median_of(store_s))}
        with engine.cache.lookup(prompt) as hit:
            assert hit.tokens == geometry.tokens
            rates["Retrieve"] = pages.load_rate(lambda: engine.retrieve(hit))
    for verb, (target, source) in {"Store": (pinned, flat), "Retrieve": (flat, pinned)}.items():
        figure = partial(Figure, f"{verb}, {geometry.name}", rates[verb], "GB/s")
        yield figure("one pinned copy", pages.rate(partial(target.copy_, source, non_blocking=True)), 0.9)
        if geometry.run_bytes <= 8192:
            yield figure("an entry for each run", _entry_per_run(pages, pinned, to_host=verb == "Store"), 2)


def _wait_pinned() -> None:
    until(lambda: all(thread.name != "kvmesh-prepare" for thread in threading.enumerate()), "the arena to be pinned")


def _entry_per_run(pages: Pages, pinned: torch.Tensor, to_host: bool) -> float:
    """Straight into the driver with arrays that are ready, so that the baseline pays nothing for Python."""
    run_bytes, layers = pages.geometry.run_bytes, planes_of(pages.tensors, [1] * len(pages.tensors)).layers
    planes = np.concatenate([layer.plane_addresses for layer in layers])
    on_gpu = np.add.outer(planes, np.array(pages.targets) * run_bytes).ravel()
    on_host = pinned.data_ptr() + np.arange(len(on_gpu)) * run_bytes
    arrays = [*((on_host, on_gpu) if to_host else (on_gpu, on_host)), np.full_like(on_gpu, run_bytes)]
    attributes, stream = cuda.CUmemcpyAttributes(), torch.cuda.Stream()
    attributes.srcAccessOrder = cuda.CUmemcpySrcAccessOrder.CU_MEMCPY_SRC_ACCESS_ORDER_STREAM
    first, failed = ctypes.c_size_t(), ctypes.c_size_t()
    words = [*(array.ctypes.data for array in arrays), len(on_gpu), attributes.getPtr(), ctypes.addressof(first), 1]
    # The unsuffixed symbol is CUDA 12.8's, which also reports the entry that failed.
    arguments = list(map(ctypes.c_size_t, [*words, ctypes.addressof(failed), stream.cuda_stream]))
    batch = ctypes.CDLL("libcuda.so.1").cuMemcpyBatchAsync

    def copy() -> None:
        assert batch(*arguments) == 0

    return pages.rate(copy)


def tier_figure(host_only: Node, with_tier: Node) -> Figure:
    pages, prompt, rates = Pages(LLAMA_8B), new_prompt(LLAMA_8B.tokens), []
    for node in (host_only, with_tier):
        node.clear_memory()
        with node.engine(pages) as engine:  # type: ignore[arg-type]
            _wait_pinned()
            engine.store(prompt)
            if node is with_tier:
                node.admin.prefetch(LLAMA_8B.name, prompt, target="gpu")
                until(lambda: with_tier.tier(GPU).chunks == LLAMA_8B.tokens // CHUNK_TOKENS, "the GPU tier to fill")
            with engine.cache.lookup(prompt) as hit:
                assert hit.sources["gpu" if node is with_tier else "host"] == LLAMA_8B.tokens
                rates.append(pages.load_rate(partial(engine.retrieve, hit)))
    return Figure("GPU tier to pages, 8B", rates[1], "GB/s", "from host memory", rates[0], 10)


def matmul_figure(node: Node, geometry: Geometry) -> Figure:
    pages, matrix = Pages(geometry), torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")
    stop = threading.Event()

    def multiply() -> None:
        for _ in range(200):
            matrix @ matrix
        torch.cuda.current_stream().synchronize()

    def store_for_ever(cache: kvmesh.Cache) -> None:
        prompt = new_prompt(geometry.tokens)
        # On a stream of its own, or else each store would wait for the multiplications.
        with torch.cuda.stream(torch.cuda.Stream()):
            while not stop.is_set():
                prompt[0] += 1
                cache.store(prompt, pages.sources).result()

    with node.engine(pages) as engine:  # type: ignore[arg-type]
        _wait_pinned()
        alone_s = median_of(lambda: seconds(multiply))
        storer = threading.Thread(target=store_for_ever, args=(engine.cache,))
        storer.start()
        beside_s = median_of(lambda: seconds(multiply))
        stop.set()
        storer.join()
    name = f"200 matrix products beside stores, {geometry.name}"
    return Figure(name, beside_s * 1e3, "ms", "alone", alone_s * 1e3, 0.97, lower_is_better=True)


def route_figures(geometry: Geometry) -> Iterator[Figure]:
    """Below the API: what `ENGINE_RUN_BYTES` and `LINK_PROGRAMS` should be."""
    pages, size_bytes, chunk_bytes = Pages(geometry), geometry.size_bytes, geometry.chunk_bytes
    planes = planes_of(pages.tensors, [1] * geometry.layers)
    copier = GpuCopier(planes)
    sources, targets = np.reshape([pages.sources, pages.targets], (2, -1, CHUNK_TOKENS // BLOCK_TOKENS))
    extents = np.array([(row, row * chunk_bytes, chunk_bytes) for row in range(len(sources))])
    with closing(Arena.create(size_bytes)) as arena, closing(Mapping(os.dup(arena.fd), size_bytes, size_bytes)) as host:
        host.prepare(size_bytes, planes.device)
        host.wait_prepared()
        for programs in (0, 2, 4, 8, 16, 32):
            copier.by_engines, copier.link_programs = not programs, programs
            route = f"{geometry.name}, {f'kernel on {programs} SMs' if programs else 'copy engines'}"
            yield Figure(f"Gather, {route}", pages.rate(lambda: copier.gather(host, sources, extents)), "GB/s")
            yield Figure(f"Scatter, {route}", pages.load_rate(lambda: copier.scatter(host, targets, extents)), "GB/s")


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs an NVIDIA GPU and a CUDA build of torch")
    hardware = f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    with LocalCluster() as cluster:
        node = Node(cluster)
        figures = [figure for geometry in GEOMETRIES for figure in host_figures(node, geometry)]
        figures.append(tier_figure(node, Node(cluster, "--gpu-memory", "2GiB")))
        figures += [matmul_figure(node, geometry) for geometry in GEOMETRIES[2:4]]
    publish("gpu", figures, hardware)
    publish("gpu-routes", [figure for geometry in GEOMETRIES for figure in route_figures(geometry)], hardware)


if __name__ == "__main__":
    main()
