"""Where words start in Chinese, which is written without spaces. The segmenter is jieba's, through rjieba."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from maskwork.errors import require

_HAN = "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af"
_RUN = re.compile(f"[{_HAN}]{{2,}}")


class ChineseSegmenter:
    """Joins Chinese characters into words. Other text is left as it is."""

    def __init__(self) -> None:
        self.cut = require("rjieba", extra="chinese", purpose="--chinese-words").cut

    def continues_word(self, text: str, offsets: Sequence[tuple[int, int]]) -> NDArray[np.bool_]:
        """For each token, given its range of characters, whether it begins inside a Chinese word."""
        inside = np.zeros(len(text) + 1, np.bool_)
        for run in _RUN.finditer(text):
            inside[run.start() : run.end()] = True
            inside[run.start() + np.cumsum([0, *map(len, self.cut(run[0]))][:-1])] = False
        return inside[[start for start, _ in offsets]]
