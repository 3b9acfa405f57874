"""Generated request traces. Each generator returns prompts as lists of chunk ids, in order of arrival."""

import heapq
import itertools
import random


def _zipf(rng, count, skew):
    weights = list(itertools.accumulate(1 / rank**skew for rank in range(1, count + 1)))
    return lambda: rng.choices(range(count), cum_weights=weights)[0]


class _Ids:
    def __init__(self):
        self._counter = itertools.count()

    def take(self, count):
        return list(itertools.islice(self._counter, max(0, round(count))))


def _interleave(rng, sessions, requests):
    """Sessions arrive once a second. Each yields a prompt, and how long it then pauses."""
    due, now, prompts = [], 0.0, []
    for number, session in enumerate(sessions):
        heapq.heappush(due, (now, number, session))
        now += rng.expovariate(1)
        while due and due[0][0] < now:
            at, name, running = heapq.heappop(due)
            if step := next(running, None):
                prompts.append(step[0])
                heapq.heappush(due, (at + step[1], name, running))
        if len(prompts) >= requests:
            return prompts[:requests]


def _agent(rng, ids, system, pause_s):
    """Tool calls grow a context, which is sometimes rewound, and is summarized when it gets long."""
    prompt = system + ids.take(rng.uniform(1, 6))
    for _ in range(1 + int(rng.expovariate(1 / 15))):
        yield prompt, pause_s()
        if len(prompt) > 120:
            prompt = system + ids.take(8)
        elif rng.random() < 0.1:
            prompt = prompt[: max(len(system), len(prompt) - rng.randint(1, 6))]
        prompt = prompt + ids.take(rng.lognormvariate(0.7, 0.9))


def _chat(rng, ids, system, retyped=0):
    prompt = system + ids.take(rng.lognormvariate(1.5, 1))
    yield prompt, rng.lognormvariate(4.5, 1)
    turn = 0
    while rng.random() < min(0.35 + 0.15 * turn, 0.8):
        prompt = prompt[: max(len(system), len(prompt) - retyped)] + ids.take(retyped + rng.expovariate(0.7))
        turn += 1
        yield prompt, rng.lognormvariate(4.5, 1)


def _questions(rng, ids, documents, skew, passages, drift=0.0):
    """One-turn sessions: retrieved documents, then a question. With `drift`, the popular documents change."""
    system, pick, known = ids.take(2), _zipf(rng, documents, skew), {}
    for number in itertools.count():
        prompt, path = system, ()
        for _ in range(passages):
            path += (pick() - int(number * drift),)
            if path not in known:
                known[path] = ids.take(random.Random(path[-1]).lognormvariate(2.3, 0.8) / passages + 1)
            prompt = prompt + known[path]
        yield iter([(prompt + ids.take(rng.uniform(0, 2)), 0)])


def agents(rng, ids):
    systems, pick = [ids.take(rng.uniform(4, 24)) for _ in range(12)], _zipf(rng, 12, 1)
    return (_agent(rng, ids, systems[pick()], lambda: rng.lognormvariate(1.5, 1.3)) for _ in itertools.count())


def agents_in_step(rng, ids):
    """Every agent pauses equally long, which is the worst case for LRU."""
    system = ids.take(10)
    return (_agent(rng, ids, system, lambda: rng.uniform(4, 5)) for _ in itertools.count())


def chat(rng, ids):
    system = ids.take(1)
    return (_chat(rng, ids, system) for _ in itertools.count())


def chat_with_reasoning(rng, ids):
    """Each turn rewrites the last chunk of the one before, as when a template strips the model's reasoning."""
    system = ids.take(1)
    return (_chat(rng, ids, system, retyped=1) for _ in itertools.count())


def rag(rng, ids):
    return _questions(rng, ids, documents=4000, skew=0.9, passages=1)


def rag_with_passages(rng, ids):
    return _questions(rng, ids, documents=1000, skew=1.1, passages=4)


def rag_with_news(rng, ids):
    return _questions(rng, ids, documents=1000, skew=1, passages=1, drift=-0.05)


def mixed(rng, ids):
    sources = [agents(rng, ids), chat(rng, ids), rag(rng, ids)]
    return (next(rng.choices(sources, [1, 8, 12])[0]) for _ in itertools.count())


def shifting(rng, ids):
    """One kind of traffic gives way to another."""
    phases = [(rag, 1500), (agents, 120), (chat, 1000), (rag_with_news, 1500)]
    return (one for source, count in itertools.cycle(phases) for one in itertools.islice(source(rng, ids), count))


KINDS = {
    kind.__name__: kind
    for kind in (
        *(agents, agents_in_step, chat, chat_with_reasoning),
        *(rag, rag_with_passages, rag_with_news, mixed, shifting),
    )
}


def generate(kind, requests, seed=0):
    rng = random.Random(seed)
    return _interleave(rng, KINDS[kind](rng, _Ids()), requests)
