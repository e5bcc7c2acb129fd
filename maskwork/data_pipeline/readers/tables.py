"""CSV and TSV as people save them: any separator, titles above the header or no header, quoted or bare quotes."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, product, tee

from maskwork.data_pipeline.readers.record import MAX_RECORD, BadRecord, Missing, ReadOptions, Record, Row, plain_name
from maskwork.errors import UserError

_SEPARATORS = ("\t", ",", ";", "|")
# How R, pandas, spreadsheets and databases write a cell that has no value.
_MISSING = {mark: Missing(mark) for mark in ("NA", "N/A", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N")}
_NUMBER = re.compile(r"\s*[-+]?\d+([.,]\d+)?\s*")

Lines = Iterator[tuple[int, str]]


def read_table(lines: Lines, name: str, options: ReadOptions, expected: Sequence[str]) -> Iterator[Record]:
    """`expected` holds the names, or numbers, of the columns that may be asked for. They help to find the header."""
    csv.field_size_limit(MAX_RECORD)
    head = [line for _, line in islice(lines, 70)]
    if not any(map(str.strip, head)):
        return
    names = {plain_name(field) for field in expected if not field.isdecimal()}
    start, separator = _find_first_row(head, names)
    for number, line in enumerate(head[:start], start=1):
        if line.strip(f"{separator} "):
            options.say(f"{name}, line {number}: taking {line!r:.80} for a title above the table.", logging.WARNING)
    width = len(_cells(head[start], separator))
    spaced = head[start].count(f"{separator} ") == width - 1 > 0
    # In a single column, nothing separates.
    rows = _rows(chain(enumerate(head[start:], start + 1), lines), separator if width > 1 else "\x1f", width, spaced)
    rows, sample = tee(row for row in rows if any(map(str.strip, row[1])))
    first, *later = [cells for _, cells in islice(sample, 50)] or [[]]
    del sample  # or it would keep every row
    if _is_header(first, later, names, by_number=any(map(str.isdecimal, expected))):
        header = [cell.strip() for cell in first]
        options.say(f"{name}, line {start + 1}: the header is {header!s:.300}.", about=f"header {header}")
    else:
        header = []
        options.say(f"{name} has no header: line {start + 1} is data, and the columns are 1 to {len(first)}.")
    columns = [cell or str(number) for number, cell in enumerate(header or [""] * len(first), start=1)]
    if repeated := [column for column, times in Counter(map(plain_name, columns)).items() if times > 1]:
        raise UserError(f"{name}, line {start + 1}: the header names '{repeated[0]}' twice.")
    for number, cells in rows:
        if len(cells) < len(columns) or any(map(str.strip, cells[len(columns) :])):
            options.skip(BadRecord(f"{name}, line {number}: it has {len(cells)} cells, not {len(columns)}."))
        elif [cell.strip("\ufeff \t\xa0") for cell in cells] != header:  # Joined files repeat their header.
            yield Record(Row(zip(columns, map(_MISSING.get, cells, cells), strict=False)), name, number)


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _find_first_row(head: list[str], names: set[str]) -> tuple[int, str]:
    """The index of the table's first line, and its separator. Only what looks like a title is passed over."""
    rows = {separator: [_cells(line, separator) for line in head] for separator in _SEPARATORS}

    def fitness(candidate: tuple[int, str]) -> tuple[int, ...]:
        index, separator = candidate
        cells = rows[separator][index]
        filled = [sum(1 for cell in row if cell.strip()) for row in rows[separator]]
        # A title has fewer cells than the table, or is prose, or has a blank row below it.
        prose = " " if len(cells) == 1 else f"{separator} "
        titles_only = all(
            filled[above] < filled[index] or (prose in line and prose not in head[index]) or 0 in filled[above:index]
            for above, line in enumerate(head[:index])
        )
        named = any(plain_name(cell) in names for cell in cells) and not (index and any(map(_NUMBER.fullmatch, cells)))
        widths = Counter(len(row) for row in rows[separator][index:] if row)
        usual = filled[index] > 1 and widths[len(cells)] == max(widths.values())
        return titles_only and filled[index] > 0, named, usual, -index, filled[index]

    return max(product(range(min(len(head), 20)), _SEPARATORS), key=fitness)


def _is_header(first: list[str], later: list[list[str]], names: set[str], by_number: bool) -> bool:
    """Whether a table's first row names its columns. With no sign, it does unless they are asked for by number."""
    as_pandas_numbers_them = len(first) > 1 and first == [str(number) for number in range(len(first))]
    is_named = any(plain_name(cell) in names for cell in first)
    columns = list(zip(*later, strict=False))
    if any(map(_NUMBER.fullmatch, first)):
        recurs = any(plain_name(cell) in names and cell in column for cell, column in zip(first, columns, strict=False))
        return as_pandas_numbers_them or (is_named and not by_number and not recurs)
    return is_named or not by_number or any(all(map(_NUMBER.fullmatch, column)) for column in columns)


def _rows(lines: Lines, separator: str, width: int, spaced: bool) -> Iterator[tuple[int, list[str]]]:
    """Each row's line and cells. `spaced` says that a space follows each separator."""
    is_quoted = None
    while numbered := next(lines, None):
        number, line = numbered
        cells = (line.replace(f"{separator} ", separator) if spaced else line).split(separator)
        if '"' in line and is_quoted is None:
            lines, ahead = tee(lines)
            is_quoted = _is_quoted([line, *(text for _, text in islice(ahead, 2000))], separator, width)
            del ahead
        if '"' in line and is_quoted:
            lines, ahead = tee(lines)
            texts = (f"{text}\n" for _, text in chain([numbered], ahead))
            reader = csv.reader(texts, delimiter=separator, strict=True, skipinitialspace=spaced)
            with suppress(csv.Error):  # Quotes that make no sense as quoting are text.
                unquoted = next(reader)
                if len(unquoted) == width or len(cells) != width:
                    cells = unquoted
                    list(islice(lines, reader.line_num - 1))
            del ahead, texts, reader
        yield number, cells


def _is_quoted(sample: list[str], separator: str, width: int) -> bool:
    """A CSV writer quotes every cell that holds a quote. GLUE's files, among others, quote nothing."""
    edge, quoted_cell = f"[{re.escape(separator)}\n]", r' *"(?:[^"]|"")*+" *'
    if '"' not in re.sub(f"(?<={edge}){quoted_cell}(?={edge})", "", "\n".join(["", *sample, ""])):
        return True
    rows = [line.split(separator) for line in sample if line.strip()]
    whole = [row for row in rows if len(row) == width]
    with_quotes = [cell for row in whole for cell in row if '"' in cell]
    if width == 1:  # where each line of a quoted cell looks like a whole row
        with_quotes = [cell for cell in with_quotes if '"' in cell.replace('""', "").strip('"')]
    bare = [cell for cell in with_quotes if not re.fullmatch(quoted_cell, cell)]
    return len(whole) < 0.99 * len(rows) or not bare or len(bare) < len(with_quotes) / 4
