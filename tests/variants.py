"""Ordinary files, as people, Windows and spreadsheets save them."""

import csv
import io


def varied_text(text, rng):
    """The bytes of a text with any line end, and in any encoding that Western text comes in."""
    text = text.removesuffix(rng.choice(["", "\n"])).replace("\n", rng.choice(["\n", "\r\n", "\r"]))
    return text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"]))


def varied_table(rows, rng):
    """The bytes of a table with any separator, quoting, titles, blank rows and spelling of its header."""
    out, width = io.StringIO(), len(rows[0])
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
    writer = csv.writer(out, delimiter=rng.choice(",;|\t"), quoting=quoting, lineterminator="\n")
    writer.writerows(rng.choice([[], [["Export"]], [["Our text, as of May"], []], [["Text", *[""] * (width - 1)]]]))
    padding = rng.choice([[], [""]])
    spell = rng.choice([str, str.upper, str.title, " {} ".format])
    for row in [list(map(spell, rows[0])), *rows[1:]]:
        writer.writerows([[*row, *padding], *rng.choice([[], [], [[]], [[""] * width]])])
    return varied_text(out.getvalue(), rng)
