"""The distinct sets of holders that chunks have, each kept once."""

from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence

import numpy as np
import numpy.typing as npt

from kvmesh_api.v1.model_pb2 import DISK

_WORD_BYTES = 4
_STRIP_SETS = 128


class HolderSets:
    """Numbers each set, and counts the chunks that use it. Set 0 is the empty one.

    The chunks of a prefix travel together, so they share a set: a prefix on a thousand nodes is one set, and a node's
    copy of it is one step from that set to another. A set is a sorted array of words, `holder * 2 + on_disk`.
    """

    def __init__(self) -> None:
        self._words = [b""]
        self._uses = [0]
        self._numbers = {b"": 0}
        self._free: list[int] = []
        self._unstripped: list[int] | None = None

    def __len__(self) -> int:
        return len(self._words) - len(self._free) - 1

    def words(self, numbers: Sequence[int]) -> tuple[npt.NDArray[np.intp], npt.NDArray[np.uint32]]:
        """The words of several sets, end to end, after the position in `numbers` of each word's set."""
        sets = [self._words[number] for number in numbers]
        lengths = np.fromiter(map(len, sets), np.intp, len(sets)) // _WORD_BYTES
        return np.repeat(np.arange(len(sets)), lengths), np.frombuffer(b"".join(sets), np.uint32)

    def step(self, number: int, holder: int, tier: int, chunks: int) -> tuple[int, int]:
        """Move chunks to the set that differs from theirs in one holder's tier, where 0 is absent.

        Returns that set, and the holders gained: 1, 0 or -1.
        """
        words = array("I", self._words[number])
        before = len(words)
        at = bisect_left(words, 2 * holder)
        if at < before and words[at] >> 1 == holder:
            del words[at]
        if tier:
            words.insert(at, 2 * holder + (tier == DISK))
        target = self._number_of(words.tobytes())
        self._uses[target] += chunks
        self.release(number, chunks)
        return target, len(words) - before

    def release(self, number: int, chunks: int | None = None) -> None:
        """That many chunks, or else all, no longer use the set."""
        self._uses[number] -= self._uses[number] if chunks is None else chunks
        if number and not self._uses[number]:
            self._replace(number, b"")
            self._free.append(number)

    def strip(self, gone: Sequence[int], emptied: list[int]) -> Iterator[None]:
        """Take holders out of every set, a step at a time. Sets that this empties stay taken until they are released.

        Sets change in place, so no chunk has to be visited. Two may become equal, which costs only their memory.
        """
        made_meanwhile: list[int] = []
        self._unstripped = made_meanwhile
        end = len(self._words)
        for start in range(1, end, _STRIP_SETS):
            self._strip(range(start, min(start + _STRIP_SETS, end)), gone, emptied)
            yield
        self._unstripped = None
        self._strip(list(set(made_meanwhile)), gone, emptied)

    def _strip(self, numbers: Sequence[int], gone: Sequence[int], emptied: list[int]) -> None:
        owners, words = self.words(numbers)
        leaving = np.isin(words >> 1, gone)
        kept = words[~leaving]
        bounds = np.searchsorted(owners[~leaving], np.arange(len(numbers) + 1))
        for at in np.unique(owners[leaving]).tolist():
            number = numbers[at]
            self._replace(number, left := kept[bounds[at] : bounds[at + 1]].tobytes())
            if not left:
                self._uses[number] += 1
                emptied.append(number)

    def _number_of(self, words: bytes) -> int:
        if (number := self._numbers.get(words)) is not None:
            return number
        if not self._free:
            self._free.append(len(self._words))
            self._words.append(b"")
            self._uses.append(0)
        self._replace(number := self._free.pop(), words)
        if self._unstripped is not None:
            self._unstripped.append(number)
        return number

    def _replace(self, number: int, words: bytes) -> None:
        if self._numbers.get(self._words[number]) == number:
            del self._numbers[self._words[number]]
        self._words[number] = words
        self._numbers.setdefault(words, number)
