"""Sentences to the token ids that open_clip would give."""

import html
import logging
from pathlib import Path

import numpy as np

from rvit_deploy.arrays import Indices
from rvit_deploy.errors import OptionError
from rvit_deploy.text.vocabulary import END, START

logger = logging.getLogger(__name__)


class SentenceTokenizer:
    def __init__(self, file: Path, context_length: int) -> None:
        from tokenizers import Tokenizer

        self._tokenizer = Tokenizer.from_buffer(file.read_bytes())
        self._context_length = context_length

    def token_ids(self, text: str) -> Indices:
        import ftfy

        words = html.unescape(html.unescape(ftfy.fix_text(text))).lower().split()
        ids = self._tokenizer.encode(" ".join([START, *words, END])).ids
        if len(ids) == 2:
            raise OptionError(f"The query {text!r} is empty. Describe what to look for.")
        if len(ids) > self._context_length:
            logger.warning(
                "The query %r... has %d tokens, and was cut to the model's %d.",
                text[:40],
                len(ids),
                self._context_length,
            )
            ids = [*ids[: self._context_length - 1], ids[-1]]
        return np.pad(np.array(ids, np.int64), (0, self._context_length - len(ids)))
