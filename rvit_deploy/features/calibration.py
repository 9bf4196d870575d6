"""Puts the cosines of every model and of every kind of query on one scale: the match.

At a match of zero the odds are even. docs/measurements.md says what the constants were fitted on.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self, cast

import numpy as np

from rvit_deploy.utils import Array, Floats

SENTENCE_WORDS = 3  # a text that says this much is a sentence
# Stands in for `unrelated_distance` where there is no calibration. CLIP's and SigLIP's are close to it.
USUAL_DISTANCE = 0.45
_AXES = 16
_LEAST_TEXTS = 2 * _AXES
# A score is a product over the root of the frame's spread. This many matches make one score.
_MATCHES_A_SCORE = 4
# Each pair is for one word and for a sentence. Other texts lie between.
# The score at which the odds are even. A sentence names several things, and each adds to its score.
_LINES = 0.43, 0.795
# A direction in which sentences differ much, such as "a man", is one in which frames do too. That raises a
# sentence's line. A word's it lowers, since such a word is a common one, and shows in many frames.
_BREADTH_WEIGHTS, _USUAL_BREADTH = (-0.25, 0.25), 0.7
# A general word, such as "person", lies near the mean of all sentences, and little of it is left without the
# styles. So its line falls with that nearness, and it leans toward the sentences that are about it.
_GENERALITY_WEIGHTS, _EXPANSIONS = (-0.12, 0), (0.3, 0)
_PICTURES_SHARE = 0.6  # of the product that unrelated pictures get, which is taken away
# A frame that scores over this for "a blank screen" or "a title card" counts against other queries.
_BLANK_LINE, _BLANK_WEIGHT, _BLANK_FLOOR = 0.55, 2, -1.5
_SAME_PICTURE = 2.5  # the match of a picture to itself, and minus that to an unrelated one
# BLAS starts its threads for a larger product, and they would spin on every core between a file's pieces.
_ROWS_A_PRODUCT = 8


@dataclass(frozen=True, kw_only=True, eq=False)
class Bank:
    """What a model makes of ordinary sentences. All of a bundle's text queries share it.

    Attributes:
        texts: `[N, D]`, their vectors.
        styles: `[S, D]`, orthonormal. They tell how a text is worded, and not what it is about.
        word_styles: Those, and the directions of languages. Taking these out of a sentence would blur it.
        axes: `[K, D]`, the sentences' principal components, each as long as their deviation along it.
        variance: What the axes leave, in any direction.
        breadth: The sentences' mean deviation along their own directions.
        blanks: `[B, D]`, the directions of texts that describe an empty frame.
        pictures: The features of a few unrelated pictures.
    """

    texts: Floats
    styles: Floats
    word_styles: Floats
    axes: Floats
    variance: float
    breadth: float
    blanks: Floats
    pictures: Floats

    @classmethod
    def of(cls, arrays: Mapping[str, Array]) -> Self | None:
        """From a bundle's calibration file. None if it has too few sentences or labels."""
        if len(arrays.get("texts", ())) < _LEAST_TEXTS:
            return None
        texts = arrays["texts"].astype(np.float32)
        mean, none = texts.mean(0), texts[:0]
        _, lengths, directions = np.linalg.svd((texts - mean) / len(texts) ** 0.5, full_matrices=False)
        axes = (lengths[:, None] * directions)[:_AXES]
        variance = float(np.square(lengths[_AXES:]).sum()) / len(mean) + 1e-12
        styles = np.linalg.qr(np.vstack([mean, arrays.get("styles", none)]).T)[0].T
        return cls(
            texts=texts,
            styles=styles,
            word_styles=np.linalg.qr(np.vstack([styles, arrays.get("languages", none)]).T)[0].T,
            axes=axes,
            variance=variance,
            breadth=float(np.sqrt(np.square(_without(texts, styles) @ axes.T).sum(1) + variance).mean()),
            blanks=_without(arrays.get("blanks", none).astype(np.float32), styles),
            pictures=arrays["pictures"].astype(np.float32),
        )

    def measure(self, rows: Floats) -> tuple[Floats, Floats]:
        """For `[T, D]` rows, the deviation of their cosines to sentences, and `[T, B]` cosines to blanks."""
        whole, axes = len(rows) - len(rows) % _ROWS_A_PRODUCT, np.vstack([self.axes, self.blanks]).T.copy()
        blocks = rows[:whole].reshape(-1, _ROWS_A_PRODUCT, rows.shape[1]) @ axes
        products = np.concatenate([blocks.reshape(whole, axes.shape[1]), rows[whole:] @ axes])
        along, blanks = np.split(products, [len(self.axes)], axis=1)
        return np.sqrt(np.vecdot(along, along) + np.float32(self.variance)), blanks


@dataclass(frozen=True, kw_only=True, eq=False)
class Calibration:
    """Turns frames into one query's matches.

    Attributes:
        direction: What a frame is multiplied with. `offset` is taken from the product.
        line: The score at which the odds are even.
        unrelated_distance: The mean 1 - cosine between unrelated pictures.
        bank: None for a picture, whose product is its score.
        wordiness: 0 for a picture or one word, up to 1 for a sentence.
        subject: That of the word that a sentence is about.
    """

    direction: Floats
    offset: float
    line: float
    unrelated_distance: float
    bank: Bank | None = None
    wordiness: float = 0.0
    subject: "Calibration | None" = None

    @classmethod
    def for_text(
        cls, vector: Floats, bank: Bank, words: float = SENTENCE_WORDS, *, english: bool = False
    ) -> Self:
        """`words` is how much the text says, from 1 to `SENTENCE_WORDS`. Set `english` if it surely is."""
        wordiness = (words - 1) / (SENTENCE_WORDS - 1)
        line, breadth_weight, generality_weight, expansion = (
            word + wordiness * (sentence - word)
            for word, sentence in (_LINES, _BREADTH_WEIGHTS, _GENERALITY_WEIGHTS, _EXPANSIONS)
        )
        styles = bank.styles if english or wordiness == 1 else bank.word_styles
        direction, mean = _without(vector, styles), bank.texts.mean(0)
        breadth = float(bank.measure(direction[None])[0][0]) / bank.breadth
        nearness = np.vecdot(bank.texts, mean)
        generality = (vector @ mean / np.linalg.norm(vector) - nearness.mean()) / max(nearness.std(), 1e-6)
        related = _without(bank.axes @ direction @ bank.axes, styles)
        direction = _without(direction + np.float32(expansion * breadth) * related, styles)
        return cls(
            direction=direction,
            offset=_PICTURES_SHARE * float(bank.pictures.mean(0) @ direction),
            line=line
            + breadth_weight * (min(breadth, 1) - _USUAL_BREADTH)
            + generality_weight * float(generality),
            unrelated_distance=unrelated_distance(bank.pictures),
            bank=bank,
            wordiness=wordiness,
        )

    @classmethod
    def for_picture(cls, vector: Floats, distance: float) -> Self:
        """`distance` is that between unrelated pictures."""
        gain = 2 * _SAME_PICTURE / _MATCHES_A_SCORE / distance
        direction = vector * np.float32(gain / np.linalg.norm(vector))
        return cls(direction=direction, offset=gain * (1 - distance / 2), line=0, unrelated_distance=distance)

    def matches(self, rows: Floats, measured: tuple[Floats, Floats] | None = None) -> Floats:
        """For `[T, D]` rows. `measured` is the bank's measure of them, if that is at hand."""
        products = np.vecdot(rows, self.direction)  # not `@`: see `_ROWS_A_PRODUCT`
        if self.bank is None:
            return cast(Floats, _MATCHES_A_SCORE * (products - np.float32(self.offset)))
        spread, blanks = measured or self.bank.measure(rows)
        root, matches = np.sqrt(spread), self.match_of(products, spread)
        excess = (blanks / root[:, None] - _BLANK_LINE).clip(0) * (1 - self.bank.blanks @ self.direction)
        lowered = matches - _MATCHES_A_SCORE * _BLANK_WEIGHT * excess.max(1, initial=0)
        found: Floats = np.maximum(lowered, np.minimum(matches, _BLANK_FLOOR))
        return found

    def match_of(self, products: Floats, spread: Floats) -> Floats:
        """A text's matches, from the rows' products with `direction`, before blank frames are lowered."""
        scores = (products - np.float32(self.offset)) / np.sqrt(spread)
        return cast(Floats, _MATCHES_A_SCORE * (scores - np.float32(self.line)))


def unrelated_distance(pictures: Array) -> float:
    pictures = pictures.astype(np.float32)
    return max(1 - float((pictures @ pictures.T)[np.triu_indices(len(pictures), 1)].mean()), 1e-4)


def _without(vectors: Floats, styles: Floats) -> Floats:
    """Unit vectors, with what lies along the styles taken out."""
    left = vectors - vectors @ styles.T @ styles
    unit: Floats = (left / np.linalg.norm(left, axis=-1, keepdims=True).clip(1e-6)).astype(np.float32)
    return unit
