"""How context parallelism shares out a packed row: its tokens outside attention, and its heads inside."""

import math
from typing import NamedTuple

from shardplan.schemas.arithmetic import ceil_div

# A single token would be compiled apart.
_FEWEST_TOKENS = 2


class TokenSplit(NamedTuple):
    """Each rank has `width` places: a run of the row's tokens, and then padding."""

    tokens: int
    ranks: int
    least_padding: int = 0

    @property
    def _run(self) -> int:
        return ceil_div(self.tokens, self.ranks)

    @property
    def width(self) -> int:
        return max(self._run + self.least_padding, _FEWEST_TOKENS)

    def tokens_of(self, rank: int) -> range:
        return range(self.tokens)[rank * self._run : (rank + 1) * self._run]


class HeadSplit(NamedTuple):
    """Each rank attends with equally many heads. Copies of the last head fill the places that are left over."""

    heads: int
    key_heads: int
    ranks: int

    @property
    def local_heads(self) -> int:
        return ceil_div(self.heads, self.ranks)

    @property
    def local_key_heads(self) -> int:
        """A key/value head is repeated where its query heads are on several ranks, or are not grouped alike there."""
        return self.local_heads // math.gcd(self.local_heads, self.heads // self.key_heads)

    def query_order(self) -> list[int]:
        """The heads of the first rank, then those of the second, and so on."""
        return [min(place, self.heads - 1) for place in range(self.ranks * self.local_heads)]

    def key_order(self) -> list[int]:
        sharing_a_key = self.local_heads // self.local_key_heads
        return [head * self.key_heads // self.heads for head in self.query_order()[::sharing_a_key]]
