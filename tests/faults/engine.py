"""A client process. It takes commands on a socket, and reports in JSON lines on its standard output."""

import json
import os
import random
import sys
import threading
import time
from collections import Counter
from multiprocessing.connection import Listener
from pathlib import Path
from types import SimpleNamespace

import kvmesh
from faults import workload
from faults.worker import Violation, Worker
from kvmesh.transfer import Transfer

READY = "the engine is ready"


class Report:
    def __init__(self):
        self._counts, self._lock = Counter(), threading.Lock()

    def send(self, **event):
        os.write(1, json.dumps(event).encode() + b"\n")

    def count(self, **amounts):
        with self._lock:
            self._counts.update(amounts)

    def lookup(self, seconds):
        self.count(**{f"lookups_under_ms_{1 << int(seconds * 1000).bit_length()}": 1})

    def flush(self):
        with self._lock:
            counts, self._counts = self._counts, Counter()
        if counts:
            self.send(counts=counts)


class Trap:
    """Stops a copy just before it touches the arena, which is the worst moment to be frozen at."""

    def __init__(self):
        self._open, self._caught = threading.Event(), threading.Event()
        self._open.set()
        copy = Transfer._copy

        def trapped(transfer, rows):
            if not self._open.is_set():
                self._caught.set()
                self._open.wait()
            copy(transfer, rows)

        Transfer._copy = trapped

    def close(self, patience_s):
        self._caught.clear()
        self._open.clear()
        return self._caught.wait(patience_s)

    def open(self):
        self._open.set()


class Engine:
    """Each `do_` method is a command."""

    def __init__(self, settings):
        self._settings, self._report, self._trap = settings, Report(), Trap()
        self._client = kvmesh.connect(settings.socket, required=False)
        self._workers = [Worker(self._client, self._report) for _ in range(settings.threads)]
        self._busy = [threading.Lock() for _ in self._workers]
        self._running = threading.Event()
        self._running.set()

    def serve(self):
        Path(self._settings.control).unlink(missing_ok=True)
        listener = Listener(self._settings.control, backlog=16)
        for worker, busy in zip(self._workers, self._busy, strict=True):
            threading.Thread(target=self._guarded, args=(self._work, worker, busy), daemon=True).start()
        threading.Thread(target=self._keep_reporting, daemon=True).start()
        print(READY, flush=True)
        while True:
            with listener.accept() as connection:
                name, *arguments = connection.recv()
                connection.send(self._guarded(getattr(self, f"do_{name}"), *arguments))

    def do_pause(self):
        """Returns once every call has ended."""
        self._running.clear()
        for worker, busy in zip(self._workers, self._busy, strict=True):
            with busy:
                worker.check_idle()
        self._report.flush()

    def do_resume(self):
        for worker in self._workers:
            worker.check_idle()
        self._running.set()

    def do_store(self, seed):
        return self._workers[0].store(prompt := workload.fresh(seed)) == len(prompt.tokens)

    def do_load(self, seed):
        return self._workers[0].load(prompt := workload.fresh(seed)) == len(prompt.tokens)

    def do_trap(self, patience_s):
        return self._trap.close(patience_s)

    def do_untrap(self):
        self._trap.open()

    def _work(self, worker, busy):
        settings = self._settings
        rng = random.Random(f"{settings.seed} {self._workers.index(worker)} {os.getpid()}")
        while True:
            time.sleep(rng.uniform(0, 2 * settings.pause_s))
            self._running.wait()
            first = int((time.monotonic() - settings.epoch) * settings.new_documents_per_s)
            prompt = workload.draw(rng, first, settings.documents)
            with busy:
                if not self._running.is_set():
                    continue
                if settings.greedy:
                    worker.flood(rng)
                else:
                    worker.step(rng, prompt, settings.destinations)

    def _keep_reporting(self):
        while True:
            time.sleep(0.5)
            self._report.flush()

    def _guarded(self, action, *arguments):
        try:
            return action(*arguments)
        except Violation as violation:
            self._report.send(violation=str(violation))


if __name__ == "__main__":
    Engine(SimpleNamespace(**json.loads(sys.argv[1]))).serve()
