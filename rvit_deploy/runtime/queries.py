"""Makes queries, each with its calibration."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from rvit_deploy.bundle import CALIBRATION, LABELS, Bundle
from rvit_deploy.errors import OptionError, mention
from rvit_deploy.features import SENTENCE_WORDS, Bank, Calibration, Query, unrelated_distance
from rvit_deploy.runtime.batcher import Batcher
from rvit_deploy.text import phrases
from rvit_deploy.text.labels import Labels
from rvit_deploy.text.sentences import SentenceTokenizer
from rvit_deploy.utils import Array, Floats, load_arrays


class QueryMaker:
    def __init__(self, bundle: Bundle, batcher: Batcher) -> None:
        self._bundle, self._manifest, self._batcher = bundle, bundle.manifest, batcher
        self._subjects: dict[str | None, Calibration] = {}

    @cached_property
    def tokenizer(self) -> SentenceTokenizer:
        return SentenceTokenizer.of(self._bundle)

    @cached_property
    def stored(self) -> dict[str, Array]:
        """The arrays of the bundle's calibration file. A bundle of format 1 has none."""
        return load_arrays(self._bundle.verified(CALIBRATION)) if CALIBRATION in self._manifest.files else {}

    def vectors(self, texts: list[str]) -> Floats:
        """The model's own embeddings of one or more sentences, or of a classifier's labels."""
        for text in texts:
            if not isinstance(text, str):
                raise OptionError(f"A text query must be a string, not {type(text).__name__}.")
            if not text.strip():
                raise OptionError("The query is empty. Describe what to look for.")
        if self._manifest.text:
            return np.stack(self._batcher.run("text", [self.tokenizer.inputs(text) for text in texts]))
        if LABELS in self._manifest.files:
            return np.stack([self._labels.vector(text) for text in texts])
        raise OptionError(
            f"{self._manifest.source} has no text tower and no labels.",
            f"Search it by picture, with {mention('image')}.",
        )

    def from_texts(self, texts: list[str]) -> list[Query]:
        return [
            self._query(text, vector, self._calibrate(text, vector))
            for text, vector in zip(texts, self.vectors(texts), strict=True)
        ]

    def from_picture(self, name: str, vector: Floats) -> Query:
        if not self.stored:
            return self._query(name, vector, None)
        distance = unrelated_distance(self.stored["pictures"])
        return self._query(name, vector, Calibration.for_picture(vector, distance))

    def _query(self, text: str, vector: Floats, calibration: Calibration | None) -> Query:
        return Query(
            vector=vector, fingerprint=self._manifest.fingerprint, text=text, calibration=calibration
        )

    def _calibrate(self, text: str, vector: Floats) -> Calibration | None:
        if (bank := self._bank) is None:
            return None
        if not self._manifest.text:
            return Calibration.for_text(vector, bank)
        subject = phrases.find_subject(text)
        if (words := phrases.count_words(text, self.tokenizer.count_word_tokens)) < SENTENCE_WORDS:
            vector = vector + self.vectors([phrases.as_caption(text)])[0]
            subject = phrases.find_placed(text)
        if subject and subject not in self._subjects:
            both_ways = self.vectors([subject, phrases.as_caption(subject)])
            self._subjects[subject] = Calibration.for_text(both_ways.sum(0), bank, 1, english=True)
        return replace(Calibration.for_text(vector, bank, words), subject=self._subjects.get(subject))

    @cached_property
    def _labels(self) -> Labels:
        return Labels(self._bundle.verified(LABELS))

    @cached_property
    def _bank(self) -> Bank | None:
        if self.stored and self._manifest.text and "styles" not in self.stored:  # a bundle may lack them
            return Bank.of(self.stored | phrases.embed_phrases(self.vectors))
        return Bank.of(self.stored)
