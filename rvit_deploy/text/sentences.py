"""Tokenizes sentences for the text graph, with the same token ids as the model's own library."""

import html
import re
from collections.abc import Iterable
from typing import Self
from unicodedata import normalize

import numpy as np

from rvit_deploy.bundle import TOKEN_TABLE, TOKENIZER, Bundle, TextConfig, text_port
from rvit_deploy.errors import BundleError, OptionError
from rvit_deploy.utils import Array, Indices, logger, map_array

_MAX_CHARACTERS = 50_000  # far more than any model's context holds
_MAX_ESCAPES, _PIECE = 16, 4000
_UNDECODED = re.compile("[\ud800-\udfff]")  # how Python keeps the bytes of an argument that are not UTF-8


class SentenceTokenizer:
    """`vocabulary` is the text of a `tokenizer.json`. `table` is needed under `host_embedding`."""

    def __init__(self, vocabulary: str, config: TextConfig, table: Array | None = None) -> None:
        from tokenizers import Tokenizer

        try:
            self._tokenizer = Tokenizer.from_str(vocabulary)
        except Exception as error:  # tokenizers raises a bare Exception
            raise BundleError(f"The model's {TOKENIZER} is not valid: {error}") from error
        if (size := self._tokenizer.get_vocab_size()) > config.vocabulary_size:
            raise BundleError(f"{TOKENIZER} has {size} tokens, and the model only {config.vocabulary_size}.")
        self._config, self._table, rules = config, table, config.tokenizer
        self._start = [] if rules.start_token is None else [self._id_of(rules.start_token)]
        self._end, self._padding = self._id_of(rules.end_token), self._id_of(rules.padding_token)

    @classmethod
    def of(cls, bundle: Bundle) -> Self:
        config = bundle.manifest.text
        assert config
        table = map_array(bundle.verified(TOKEN_TABLE)) if config.host_embedding else None
        return cls(bundle.verified(TOKENIZER).read_text(encoding="utf-8"), config, table)

    def inputs(self, text: str) -> dict[str, Array]:
        """One row of the text graph's input."""
        ids, port = self.token_ids(text), text_port(self._config)
        return {port.name: ids if self._table is None else np.array(self._table[ids], port.dtype)}

    def batch(self, texts: Iterable[str]) -> dict[str, Array]:
        name = text_port(self._config).name
        return {name: np.stack([self.inputs(text)[name] for text in texts])}

    def token_ids(self, text: str) -> Indices:
        """Token ids, padded to the context length or, with a warning, truncated to it."""
        ids, length = self._encode(text), self._config.context_length
        if _UNDECODED.search(text):
            logger.warning("The query %r holds bytes that are not UTF-8, and may be misread.", text[:80])
        if len(text) > _MAX_CHARACTERS:
            logger.warning("The query %r... has %s characters, and was cut.", text[:40], f"{len(text):,}")
        elif len(ids) > length:
            logger.warning(
                "The query %r... has %d tokens, and was cut to the model's %d.", text[:40], len(ids), length
            )
        ids = [*ids[:-1][: length - 1], self._end]
        return np.array(ids + [self._padding] * (length - len(ids)), np.int64)

    def count_tokens(self, text: str) -> int:
        """The number of tokens that the model reads, without padding."""
        return min(len(self._encode(text)), self._config.context_length)

    def count_word_tokens(self, word: str) -> int:
        return len(self._tokenizer.encode(composed(word), add_special_tokens=False).ids)

    def _encode(self, text: str) -> list[int]:
        rules, text = self._config.tokenizer, composed(text)
        if rules.repair_text:
            words = _repaired(text).split()
        elif _UNDECODED.search(text):
            raise OptionError(f"The query {text[:80]!r} holds bytes that are not UTF-8. Give it as UTF-8.")
        else:  # other spaces, such as the ideographic one, have tokens of their own
            words = re.findall(r"\S+", text, re.ASCII)
        clean = " ".join(words).lower() if rules.lower_case else " ".join(words)
        if not (ids := self._tokenizer.encode(clean, add_special_tokens=False).ids):
            raise OptionError(f"The query {text[:80]!r} is empty. Describe what to look for.")
        return [*self._start, *ids, self._end]

    def _id_of(self, token: str) -> int:
        found: int | None = self._tokenizer.token_to_id(token)
        if found is None:
            raise BundleError(f"The model's {TOKENIZER} lacks the token {token!r}.")
        return found


def composed(text: str) -> str:
    """macOS and some keyboards give a letter and its accents apart. The models learned them joined."""
    text = text[:_MAX_CHARACTERS]
    # In pieces, since sorting a run of accents takes the square of its length. A context fits in the first.
    return "".join(normalize("NFC", text[at : at + _PIECE]) for at in range(0, len(text), _PIECE))


def _repaired(text: str) -> str:
    """CLIP's cleaning. ftfy makes a pass for each level of `&amp;amp;`, so the depth is checked first."""
    import ftfy

    probe = text
    for _ in range(_MAX_ESCAPES + 1):
        probe, before = ftfy.fix_text(ftfy.fixes.unescape_html(probe), unescape_html=False), probe
        if probe == before:
            return html.unescape(html.unescape(ftfy.fix_text(text)))
    raise OptionError(
        f"The query {text[:40]!r}... has HTML escapes nested over {_MAX_ESCAPES} deep. Give it as plain text."
    )
