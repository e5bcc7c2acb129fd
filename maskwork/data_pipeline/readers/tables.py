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
    separators: Sequence[str] = _SEPARATORS
    if declared := re.fullmatch(r'"?sep=([^\w"])"?\W*', head[0], re.IGNORECASE):  # Excel's convention
        head[0], separators = "", [declared[1]]
        if not any(map(str.strip, head)):
            return
    start, separator = _find_first_row(head, names, separators)
    for number, line in enumerate(head[:start], start=1):
        if line.strip(f"{separator} "):
            options.say(f"{name}, line {number}: taking {line!r:.80} for a title above the table.", logging.WARNING)
    width = _widths(head[start:], separator)[0]
    spaced = head[start].count(f"{separator} ") == width - 1 > 0
    # In a single column, nothing separates.
    rows = _rows(chain(enumerate(head[start:], start + 1), lines), separator if width > 1 else "\x1f", width, spaced)
    rows, sample = tee(row for row in rows if any(map(str.strip, row[1])))
    first, *later = [cells for _, cells in islice(sample, 50)] or [[]]
    del sample  # or it would keep every row
    if _is_header(first, later, names, by_number=any(map(str.isdecimal, expected))):
        if name.lower().endswith(".txt") and not later and not _named(first, names):
            raise UserError(
                f"{name} has one line of text, and is no table. A file for each example, as in a folder for each "
                "class, is not read: gather the examples into a CSV or JSON Lines file."
            )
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


def _widths(lines: list[str], separator: str) -> list[int]:
    """The number of cells of the row that begins on each line. It is 0 where a quoted cell runs on from above."""
    widths: list[int] = []
    while rest := lines[len(widths) :]:
        reader = csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=True)
        try:
            widths += [len(next(reader))] + [0] * (reader.line_num - 1)
        except csv.Error:  # The quotes are bare, or the lines end within the cell.
            widths.append(len(_cells(rest[0], separator)))
    return widths


def _filled(cells: list[str]) -> int:
    """The cells up to the last that is not blank."""
    return max((number for number, cell in enumerate(cells, start=1) if cell.strip()), default=0)


def _named(cells: list[str], names: set[str]) -> set[str]:
    return names.intersection(map(plain_name, cells))


def _has_numbers(rows: list[list[str]]) -> bool:
    """Whether some column holds only numbers."""
    return any(all(map(_NUMBER.fullmatch, column)) for column in zip(*filter(_filled, rows), strict=False))


def _find_first_row(head: list[str], names: set[str], separators: Sequence[str]) -> tuple[int, str]:
    """The index of the table's first line, and its separator. Only titles are passed over."""
    parsed = {separator: [_cells(line, separator) for line in head] for separator in separators}
    all_widths = {separator: _widths(head, separator) for separator in separators}

    def fitness(candidate: tuple[int, str]) -> tuple[bool, bool, bool, int, int]:
        index, separator = candidate
        rows, filled = parsed[separator], _filled(parsed[separator][index])
        width, widths = all_widths[separator][index], Counter(filter(None, all_widths[separator][index:]))
        is_usual = widths[width] == max(widths.values(), default=-1)
        is_named = bool(_named(rows[index], names)) and (not index or (is_usual and widths.total() > 1))
        # A title has another width than the table, or fewer cells, or is prose. Other lines could be rows.
        is_tight = f"{separator} " not in head[index]
        doubtful = [
            row
            for row, line in zip(rows[:index], head, strict=False)
            if len(row) == len(rows[index]) and _filled(row) >= filled and not (is_tight and f"{separator} " in line)
        ]
        is_possible = not doubtful or (is_named and _stands_out(rows, index, doubtful, names))
        is_wide = filled > 1 or width > len(rows[index])
        return filled > 0 and width > 0 and is_possible, is_named, is_usual and is_wide, -index, filled

    return max(product(range(min(len(head), 20)), separators), key=fitness)


def _stands_out(rows: list[list[str]], index: int, above: list[list[str]], names: set[str]) -> bool:
    """Whether a row is plainly the header, though lines `above` it are like rows. A cell "text" is not enough."""
    if any(map(_NUMBER.fullmatch, rows[index])) or any(_named(row, names) for row in above):
        return False
    is_set_apart = not _filled(rows[index - 1]) or all(row[0].startswith("#") for row in above)
    below = [row for row in rows[index + 1 :] if len(row) == len(rows[index])]
    is_lone_title = len(above) == len(rows[index]) == 1
    return is_set_apart or is_lone_title or len(_named(rows[index], names)) > 1 or _has_numbers(below)


def _is_header(first: list[str], later: list[list[str]], names: set[str], by_number: bool) -> bool:
    """Whether a table's first row names its columns. With no sign, it does unless they are asked for by number."""
    as_pandas_numbers_them = len(first) > 1 and first == [str(number) for number in range(len(first))]
    is_named = bool(_named(first, names))
    columns = list(zip(*later, strict=False))
    if any(map(_NUMBER.fullmatch, first)):
        recurs = any(plain_name(cell) in names and cell in column for cell, column in zip(first, columns, strict=False))
        return as_pandas_numbers_them or (is_named and not by_number and not recurs)
    return is_named or not by_number or _has_numbers(later)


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
