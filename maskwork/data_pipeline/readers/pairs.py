"""Pairs of a query and its document, with any hard negatives, as a file's records hold them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from maskwork.data_pipeline.readers.record import BadRecord, ReadOptions, Record, fields_of, is_null
from maskwork.errors import UserError


@dataclass(frozen=True)
class PairFields:
    """Which fields of a record hold its texts, and the prompts that go before them."""

    query: str
    document: str
    """These two may be templates."""
    negatives: tuple[str, ...] = ()
    """Each holds one text or a list. A record may lack them."""
    prompts: tuple[str, str] = ("", "")
    """For a query, and for every other text."""

    @classmethod
    def of_flags(
        cls,
        query: str | None,
        document: str | None,
        negatives: Sequence[str],
        prompts: tuple[str, str],
        text_field: str | None,
    ) -> "PairFields | None":
        """From those of `data prepare`; None if it is to read plain text."""
        if query and document and not text_field:
            return cls(query, document, tuple(negatives), prompts)
        if query or document or negatives or any(prompts):
            raise UserError("Pairs need both --input and --target, and no --text-field.")
        return None

    @property
    def names(self) -> list[str]:
        return fields_of(self.query, self.document, *self.negatives)

    def read(self, records: Iterable[Record], options: ReadOptions) -> Iterator[tuple[Record, tuple[str, ...]]]:
        """Each pair with its record: the query, the document and the negatives. One that lacks a side has no texts."""
        unseen, record = set(self.negatives), None
        for record in records:
            present = [name for name in self.negatives if record.first_of([name])]
            unseen.difference_update(present)
            try:
                yield from [(record, texts) for texts in self._pairs(record, present, options)]
            except BadRecord as bad:
                options.skip(bad)
        if record and unseen:
            record.all(min(unseen))  # It names the fields that there are.

    def _pairs(self, record: Record, present: list[str], options: ReadOptions) -> Iterator[tuple[str, ...]]:
        options.say(f"Reading pairs from {record.file} and any like it: {record.describe(self.names)}.", about="pairs")
        query = record.text(self.query)
        documents = [record.text(self.document)] if "{" in self.document else record.texts(self.document)
        if len(documents) > 1:
            options.say(
                f"{record.place}: each text of the list '{self.document}' makes a pair with the query. To join them "
                f"instead, name the field as {{{self.document}}}.",
                about="documents",
            )
        negatives = [record.as_text(each, name) for name in present for each in record.items(name) if not is_null(each)]
        for document in documents or [""]:
            if query.strip() and document.strip():
                others = (self.prompts[1] + text for text in (document, *negatives) if text.strip())
                yield self.prompts[0] + query, *others
            else:
                yield ()
