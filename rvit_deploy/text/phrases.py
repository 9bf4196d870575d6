"""The phrases that confidence is calibrated on, and the counts and subjects of a query's own words.

They were written for this project. None is from a data set.
"""

import re
from collections.abc import Callable
from itertools import pairwise

import numpy as np

from rvit_deploy.features import SENTENCE_WORDS
from rvit_deploy.text.sentences import composed
from rvit_deploy.utils import Floats

# These name nothing that a picture could show.
_EMPTY = ("a photo", "an image", "a video", "something", "this is it", "lorem ipsum", "kdjfhs", "zxq vvt")
# The same in other languages. Without these, a word's language hides much of its sense.
_FOREIGN = (
    *("una foto", "algo", "ein Foto", "etwas", "une photo", "quelque chose", "фото", "что-то"),
    *("照片", "东西", "写真です", "사진", "صورة", "شيء", "तस्वीर", "कुछ"),
)
_NOUNS = (
    *("apple", "candle", "ladder", "pillow", "hammer", "bridge", "rabbit", "desert"),
    *("wallet", "nurse", "cloud", "bottle", "harbour", "fence", "piano", "spider"),
)
_BLANKS = (
    ("a blank screen", "a plain solid colour with nothing on it", "an empty background"),
    ("a title card with a few words", "plain text on a plain background"),
)
# What comes into a camera's view.
_SUBJECTS = """
    person people someone somebody man men guy woman women lady child children boy girl kid kids
    worker courier stranger intruder visitor pedestrian cyclist
    animal animals dog dogs cat cats bird birds deer fox bear horse cow
    vehicle vehicles car cars truck trucks lorry van bus tractor forklift train boat
    bicycle bike motorcycle motorbike scooter package parcel smoke fire
"""
_SUBJECT_WITHIN_WORDS = 4
_PLACING = ("at", "by", "in", "on")  # longer ones count as words, and make a sentence
_ARTICLES = "the and ein eine einen der die das una uno une les los las uma een het ett"
_NO_SPACES = re.compile("[\u0e00-\u0eff\u3040-\u9fff]")  # Thai, Lao, Japanese and Chinese
_FURTHER_TOKEN = 0.4  # of a word
_LONGEST_PHRASE = 60  # characters


def as_caption(text: str) -> str:
    """The models were trained on captions, and place a word better within one."""
    return f"a photo of {text.strip()}."


def embed_phrases(embed: Callable[[list[str]], Floats]) -> dict[str, Floats]:
    """The arrays `styles`, `languages` and `blanks` of a bundle's calibration."""

    def both_ways(texts: tuple[str, ...]) -> Floats:
        rows: Floats = embed([*texts, *map(as_caption, texts)]).reshape(2, len(texts), -1)
        return rows

    return {
        "styles": np.vstack([embed(list(_EMPTY)).mean(0), both_ways(_NOUNS).mean(1)]),
        "languages": embed(list(_FOREIGN)),
        "blanks": np.stack([both_ways(texts).mean((0, 1)) for texts in _BLANKS]),
    }


def count_words(text: str, count_tokens: Callable[[str], int]) -> float:
    """A text's length in words, from 1 up to `SENTENCE_WORDS`. `count_tokens` takes a word.

    Articles do not count. A word of several tokens counts more, which also serves scripts without spaces.
    """
    if len(text := composed(text)) > _LONGEST_PHRASE:
        return SENTENCE_WORDS
    words = [word for word in _words(text) if len(word) >= 3 or not word.isascii()]
    counted = [word for word in words if word not in _ARTICLES.split()][:SENTENCE_WORDS]
    count = sum(1 + _FURTHER_TOKEN * _further_tokens(word, count_tokens(word)) for word in counted)
    return min(max(count, 1), SENTENCE_WORDS)


def _further_tokens(word: str, tokens: int) -> int:
    """No vocabulary has all of another alphabet's words whole. One that it spells out is still unknown."""
    is_known = not word.isascii() and not _NO_SPACES.search(word) and tokens <= min(3, len(word) - 1)
    return 0 if is_known else tokens - 1


def find_subject(text: str) -> str | None:
    """The thing that an English sentence is about, if it is one that comes into a camera's view."""
    return next((word for word in _words(text)[:_SUBJECT_WITHIN_WORDS] if word in _SUBJECTS.split()), None)


def find_placed(text: str) -> str | None:
    """The thing that a short text sets somewhere: "car" in "a car on the road", and none in "a car wash"."""
    return next((word for word, after in pairwise(_words(text)) if after in _PLACING), None)


def _words(text: str) -> list[str]:
    # Not \w, which ends at a vowel sign.
    return re.findall(r"[^\s!-/:-@\[-`{-~\ud800-\udfff]+", composed(text).lower())
