"""Lists of slots, written `1,2,3,[9,12],17`. A slot is block id * block tokens + offset; ranges include both ends."""

import array
import re

import numpy as np
import numpy.typing as npt

from kvmesh_api.errors import InvalidRequest
from kvmesh_api.limits import MAX_TOKENS

_ITEM = re.compile(r"\s*+(?:(\d{1,18})|\[\s*+(\d{1,18})\s*+,\s*+(\d{1,18})\s*+\])\s*+(?:,(?!\s*+\Z)|\Z)", re.A)


def parse_slots(text: str) -> npt.NDArray[np.int64]:
    """The slots in the order written, repeats included."""
    _check_count(text.count(",") - text.count("[") + 1)
    slots, position = array.array("q"), 0
    while position < len(text) or not slots:
        item = _ITEM.match(text, position)
        if not item:
            raise InvalidRequest(
                f"the slots cannot be read at character {position + 1}, {text[position : position + 20]!r}; "
                "write them like 1,2,3,[9,12],17"
            )
        first, last = int(item[1] or item[2]), int(item[1] or item[3])
        if last < first:
            raise InvalidRequest(f"the slot range [{first},{last}] runs backwards; put the lower end first")
        _check_count(len(slots) + last - first + 1)
        slots.extend(range(first, last + 1))
        position = item.end()
    return np.frombuffer(slots, np.int64)


def format_slots(slots: npt.ArrayLike) -> str:
    """The inverse of `parse_slots`, with each run of consecutive slots as a range."""
    ids = np.asarray(slots, np.int64)
    if not ids.size:
        return ""
    breaks = np.diff(ids) != 1
    runs = zip(ids[np.append(True, breaks)].tolist(), ids[np.append(breaks, True)].tolist(), strict=True)
    return ",".join(str(first) if first == last else f"[{first},{last}]" for first, last in runs)


def _check_count(slots: int) -> None:
    if slots > MAX_TOKENS:
        raise InvalidRequest(f"there are more slots than the limit of {MAX_TOKENS}; ask for them in parts")
