"""Seeded inputs that are nearly right."""

import random

from google.protobuf.descriptor import FieldDescriptor

_ODD_TEXTS = [*"0123456789,.:[]-+eE _/%\0\n\x1b", "\u0663", "\u212a", "\udcff", "\ufeff", "9" * 30, " " * 5000]
_NUMBERS = [0, 1, 2, 255, 256, 257, 4096, 2**22 + 1, 2**31 - 1, 2**31, 2**32 - 1]


def mutated_texts(samples, seed, count=3000):
    """Samples with a few characters inserted, replaced or removed."""
    rng = random.Random(seed)
    for _ in range(count):
        pieces = list(rng.choice(samples))
        for _ in range(rng.randint(1, 3)):
            at = rng.randint(0, len(pieces))
            pieces[at : at + rng.randint(0, 1)] = rng.choice([[], [rng.choice(_ODD_TEXTS)], [rng.choice(_ODD_TEXTS)]])
        yield "".join(pieces)


def mutated_bytes(data, rng):
    """A message with a few bytes changed, or cut short."""
    damaged = bytearray(data or b"\0")
    for _ in range(rng.randint(1, 3)):
        damaged[rng.randrange(len(damaged))] = rng.randrange(256)
    return bytes(damaged[: rng.choice([None, rng.randrange(len(damaged))])])


def scramble(message, rng, odd_values, share=0.3):
    """Give about `share` of a message's fields edge values. Text comes from `odd_values`, by field name or else "*"."""
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.message_type:
            _scramble_inner(value, rng, odd_values, share)
        elif rng.random() >= share:
            continue
        elif hasattr(value, "extend"):
            value[:] = [_odd_value(field, rng, odd_values) for _ in range(rng.randint(0, 3))]
        else:
            setattr(message, field.name, _odd_value(field, rng, odd_values))
    return message


def _scramble_inner(inner, rng, odd_values, share):
    if hasattr(inner, "items") or rng.random() < 0.5:
        return
    for each in [*inner, *([inner.add()] if rng.random() < share else [])] if hasattr(inner, "add") else [inner]:
        scramble(each, rng, odd_values, share)


def _odd_value(field, rng, odd_values):
    match field.type:
        case FieldDescriptor.TYPE_STRING:
            return rng.choice(odd_values.get(field.name, odd_values["*"]))
        case FieldDescriptor.TYPE_BYTES:
            return rng.randbytes(rng.choice([0, 1, 8, 15, 16, 17, 32, 64, 4096]))
        case FieldDescriptor.TYPE_BOOL:
            return rng.random() < 0.5
        case FieldDescriptor.TYPE_ENUM:
            return rng.randint(-1, 6)
        case FieldDescriptor.TYPE_DOUBLE:
            return rng.choice([-1, 1e-9, 0.05, 1e300, float("inf"), float("nan")])
        case FieldDescriptor.TYPE_UINT64 | FieldDescriptor.TYPE_FIXED64:
            return rng.choice([*_NUMBERS, 2**63, 2**64 - 1])
    return rng.choice(_NUMBERS)
