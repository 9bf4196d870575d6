"""Builds CLIP's byte-pair tokenizer for the `tokenizers` library, from the merges that open_clip ships."""

import gzip
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rvit_deploy.bundle import TokenizerConfig

VOCABULARY_SIZE = 49408
_WORD_END = "</w>"


@cache
def _read_merges() -> tuple[dict[str, int], list[tuple[str, str]]]:
    from tokenizers.pre_tokenizers import ByteLevel

    # Found and not imported, which would take seconds.
    package = find_spec("open_clip")
    assert package
    assert package.origin
    lines = gzip.decompress(Path(package.origin).with_name("bpe_simple_vocab_16e6.txt.gz").read_bytes())
    letters = sorted(ByteLevel.alphabet())
    tokens = letters + [letter + _WORD_END for letter in letters]
    pairs = map(str.split, lines.decode().split("\n")[1 : 1 + VOCABULARY_SIZE - len(tokens) - 2])
    merges = [(left, right) for left, right in pairs]
    tokens += map("".join, merges)
    return {token: index for index, token in enumerate(tokens)}, merges


@cache
def _word_pattern() -> str:
    """CLIP's pattern for a word, with each class of characters spelled out as open_clip's engine reads it.

    The engine in `tokenizers` knows an older Unicode, and takes thousands of newer letters for punctuation.
    """
    import regex  # type: ignore[import-untyped]

    characters = "".join(map(chr, range(sys.maxunicode + 1)))

    def spelled_out(members: str) -> str:
        runs = regex.finditer(f"[{members}]+", characters, regex.IGNORECASE)
        return "[" + "".join(rf"\x{{{run.start():x}}}-\x{{{run.end() - 1:x}}}" for run in runs) + "]"

    letter, digit, other = map(spelled_out, (r"\p{L}", r"\p{N}", r"^\s\p{L}\p{N}"))
    return f"(?i:'(?:s|t|re|ve|m|ll|d))|{letter}+|{digit}|{other}+"


def is_clip_vocabulary(vocabulary: Any) -> bool:
    """Whether every token has CLIP's id. The start and end tokens go by several names, and are left out."""
    return isinstance(vocabulary, dict) and _read_merges()[0].items() <= vocabulary.items()


def tokenizer_json() -> str:
    from tokenizers import Regex, Tokenizer, models, pre_tokenizers

    vocabulary, merges = _read_merges()
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, end_of_word_suffix=_WORD_END))
    into_words = pre_tokenizers.Split(Regex(_word_pattern()), "removed", invert=True)
    into_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([into_words, into_bytes])
    tokenizer.add_special_tokens([TokenizerConfig.start_token, TokenizerConfig.end_token])
    return str(tokenizer.to_str())
