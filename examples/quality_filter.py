"""One of datatrove's quality filters, for `maskwork data prepare`. From this folder:

maskwork data prepare crawl/ --out corpus --filter quality_filter:QUALITY
"""

import re

from datatrove.pipeline.filters import GopherQualityFilter
from datatrove.utils.word_tokenizers import WordTokenizer


class PlainWords(WordTokenizer):
    """In place of datatrove's own for English, which needs spaCy. With that installed, leave `language` out."""

    def word_tokenize(self, text):
        return re.findall(r"\w+|[^\w\s]", text)

    def span_tokenize(self, text):
        return [sentence.span() for sentence in re.finditer(r"[^.!?]+[.!?]*", text)]

    def sent_tokenize(self, text):
        return [text[start:stop].strip() for start, stop in self.span_tokenize(text)]


QUALITY = GopherQualityFilter(language=PlainWords())
