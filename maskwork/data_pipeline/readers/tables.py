"""CSV and TSV as people save them: any separator, titles above the header, quoted or with bare quotes."""

import csv
import logging
import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from itertools import islice

from maskwork.data_pipeline.readers.record import MAX_RECORD, BadRecord, ReadOptions, Record, plain_name, say_once
from maskwork.errors import UserError

_SEPARATORS = ("\t", ",", ";", "|")
_HEADER_WITHIN = 20
_WELL_QUOTED = re.compile(r'\s*"(?:[^"]|"")*"\s*')

csv.field_size_limit(MAX_RECORD)


class _Lines:
    """Numbered lines that can be looked at in advance, and put back."""

    def __init__(self, lines: Iterator[str]) -> None:
        self.source = enumerate(lines, start=1)
        self.waiting = deque[tuple[int, str]]()

    def take(self) -> tuple[int, str] | None:
        return self.waiting.popleft() if self.waiting else next(self.source, None)

    def ahead(self, count: int) -> list[str]:
        self.waiting.extend(islice(self.source, max(0, count - len(self.waiting))))
        return [line for _, line in islice(self.waiting, count)]


def read_table(source: Iterator[str], name: str, options: ReadOptions, expected: Sequence[str]) -> Iterator[Record]:
    """`expected` holds names that the header may have; they tell it from a title."""
    lines = _Lines(source)
    head = lines.ahead(_HEADER_WITHIN + 50)
    if not any(line.strip() for line in head):
        return
    index, separator = _find_header(head, {plain_name(field) for field in expected})
    header = [cell.strip() for cell in _cells(head[index], separator)]
    repeated = [cell for cell, count in Counter(map(plain_name, header)).items() if cell and count > 1]
    if repeated:
        raise UserError(f"{name}, line {index + 1}: the header names '{repeated[0]}' twice.")
    for number, line in enumerate(head[: index + 1], start=1):
        lines.take()
        if number <= index and line.strip(f"{separator} \n"):
            say_once(logging.INFO, f"{name}, line {number}: taking it for a title above the header.")
    spaced = len(header) > 1 and head[index].count(f"{separator} ") == len(header) - 1
    for number, cells in _Rows(lines, separator, len(header), spaced):
        if not any(map(str.strip, cells)) or [cell.strip("\ufeff ") for cell in cells] == header:
            continue
        if len(cells) == len(header):
            yield Record(dict(zip(header, cells, strict=True)), name, number)
        else:
            options.on_bad(BadRecord(name, number, f"it has {len(cells)} cells, and the header {len(header)}."))


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line.rstrip("\n")], delimiter=separator, skipinitialspace=True), [])


def _find_header(head: list[str], expected: set[str]) -> tuple[int, str]:
    def fitness(candidate: tuple[int, str]) -> tuple[bool, bool, bool, int, int]:
        index, separator = candidate
        cells = [plain_name(cell) for cell in rows[separator][index]]
        widths = Counter(len(row) for row in rows[separator][index:] if row)
        usual = bool(widths) and widths[len(cells)] == max(widths.values())
        named = sum(map(bool, cells))
        return bool(expected.intersection(cells)), named > 1 and usual, named > 0, -index, named

    rows = {separator: [_cells(line, separator) for line in head] for separator in _SEPARATORS}
    return max(
        ((index, separator) for index in range(min(len(head), _HEADER_WITHIN)) for separator in _SEPARATORS),
        key=fitness,
    )


class _Rows:
    def __init__(self, lines: _Lines, separator: str, width: int, spaced: bool) -> None:
        """`spaced` says that a space follows each separator, as in the header."""
        self.lines, self.separator, self.width, self.spaced = lines, separator, width, spaced
        self.quoted: bool | None = None

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        while taken := self.lines.take():
            number, line = taken
            if '"' in line and self.quoted is None:
                self.quoted = not self._has_bare_quotes([line, *self.lines.ahead(2000)])
            cells = self._unquote(line) if '"' in line and self.quoted else None
            yield number, cells or self._split(line)

    def _split(self, line: str) -> list[str]:
        tight = line.replace(f"{self.separator} ", self.separator) if self.spaced else line
        return self._trimmed(tight.rstrip("\n").split(self.separator))

    def _trimmed(self, cells: list[str]) -> list[str]:
        return cells if any(map(str.strip, cells[self.width :])) else cells[: self.width]

    def _has_bare_quotes(self, sample: list[str]) -> bool:
        """A CSV writer quotes every cell that holds a quote. GLUE's files, among others, quote nothing."""
        edge = f"[{re.escape(self.separator)}\n]"
        if '"' not in re.sub(rf'(?<={edge}) ?"(?:[^"]|"")*+"(?={edge})', "", f"\n{''.join(sample)}\n"):
            return False
        rows = [self._split(line) for line in sample if line.strip()]
        whole = [row for row in rows if len(row) == self.width]
        cells = [cell for row in whole for cell in row if '"' in cell]
        if self.width == 1:  # where each line of a quoted cell looks like a whole row
            cells = [cell for cell in cells if cell.replace('""', "").strip('"').count('"')]
        bare = sum(not _WELL_QUOTED.fullmatch(cell) for cell in cells)
        return len(whole) >= 0.99 * len(rows) and bare > 0 and bare * 4 >= len(cells)

    def _unquote(self, first: str) -> list[str] | None:
        """The row that starts on this line, or None if its quotes make no sense as quoting."""
        taken: list[tuple[int, str]] = []

        def continued() -> Iterator[str]:
            yield first
            while following := self.lines.take():
                taken.append(following)
                yield following[1]

        try:
            cells = self._trimmed(
                next(csv.reader(continued(), delimiter=self.separator, strict=True, skipinitialspace=self.spaced))
            )
            if len(cells) == self.width or len(self._split(first)) != self.width:
                return cells
        except csv.Error:
            pass
        self.lines.waiting.extendleft(reversed(taken))
        return None
