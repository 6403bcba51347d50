"""The text of a `split` key, such as `train[:20%]+test`, with the meaning that `datasets` gives it."""

import re
from dataclasses import dataclass

from shardplan.data.rows import bad_data

UNCOUNTED = 2**62
"""Stands for the number of rows where a slice does not depend on it."""
_BOUND = r"(?:(-?\d+(?:_\d+)*)(%?))?"
_SLICE = re.compile(rf"([\w.-]+)(?:\[{_BOUND}:{_BOUND}\])?(?:\((closest|pct1_dropremainder)\))?")
_HINT = "write a name, or a slice such as train[:1000], train[100:200] or train[-10%:]"


def have_common_rows(one: range, other: range) -> bool:
    return max(one.start, other.start) < min(one.stop, other.stop)


@dataclass(frozen=True)
class Slice:
    split: str
    start: int | None = None
    stop: int | None = None
    in_percent: bool = False
    drops_remainder: bool = False
    """Each percent has the same number of rows."""

    @property
    def is_whole(self) -> bool:
        return self.start is None and self.stop is None

    @property
    def start_needs_count(self) -> bool:
        return bool(self.start) and (self.in_percent or (self.start or 0) < 0)

    @property
    def needs_count(self) -> bool:
        """Whether its rows depend on how many the split has."""
        return self.in_percent or (self.start or 0) < 0 or (self.stop or 0) < 0

    def rows_among(self, count: int) -> range:
        def row_at(bound: int | None) -> int | None:
            if bound is None or not self.in_percent:
                return bound
            return bound * (count // 100) if self.drops_remainder else round(bound * count / 100)

        return range(count)[row_at(self.start) : row_at(self.stop)]

    def plainly_overlaps(self, other: "Slice", limit: int | None) -> bool:
        """Whether its first `limit` rows overlap the other slice, where that does not depend on the row count."""
        if self.split != other.split or (self.is_whole and other.is_whole):
            return False
        if not (self.needs_count or other.needs_count):
            return have_common_rows(self.rows_among(UNCOUNTED)[:limit], other.rows_among(UNCOUNTED))
        if limit:
            return False
        if all(each.in_percent or each.is_whole for each in (self, other)):
            return have_common_rows(self.rows_among(100), other.rows_among(100))
        return self.is_whole or other.is_whole


def _parse_slice(text: str) -> Slice:
    if (match := _SLICE.fullmatch(text.replace(" ", ""))) is None:
        raise bad_data(f"{text} is not a split or a slice of one", _HINT)
    split, start, start_unit, stop, stop_unit, rounding = match.groups()
    bounds = [None if bound is None else int(bound) for bound in (start, stop)]
    in_percent = bool(start_unit or stop_unit)  # train[10:20%] starts at 10%, as in `datasets`
    if in_percent and any(abs(bound or 0) > 100 for bound in bounds):
        raise bad_data(f"{text} has a bound past 100%", "give both bounds in percent, or both in rows")
    return Slice(split, bounds[0], bounds[1], in_percent, rounding == "pct1_dropremainder")


def parse_slices(split: str | None) -> list[Slice]:
    return [_parse_slice(text) for text in (split or "train").split("+")]
