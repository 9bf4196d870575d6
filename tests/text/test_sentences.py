import unicodedata
from dataclasses import replace

import open_clip
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rvit_deploy.errors import OptionError
from rvit_deploy.text.phrases import count_words
from rvit_deploy.text.sentences import SentenceTokenizer
from rvit_deploy.text.vocabulary import tokenizer_json
from tests import tiny

AWKWARD = [
    "a person opens the door.",
    "!",
    "Wow!!! ! a!b",
    "a 🐈 on a 👨‍👩‍👧‍👦 🇫🇷 👍🏽❤️",
    "fish &amp; chips &amp;amp; &lt;b&gt;tea&#39;s <i>&eacute;&#x1F600;&nbsp;&bogus;",
    "Café CAFÉ cafe\u0301 naïve Straße İstanbul ΟΔΟΣ",
    "the dog's, THEY'LL, we\u2019ve, 'sup, rock'n'roll, it'\u017f",
    "3.14 1080p ½ x² Ⅷ ٣",
    "猫が走る 고양이 قطة बिल्ली",
    " tabs\tand\r\nlines\u2003and\u00a0\x1f\x85\x00\u200bgaps ",
    "mojibake cafÃ© \ufb01sh \uff37ide \x1b[31mred",
    "bytes \udcff that were not UTF-8",
    "<start_of_text> a <END_of_text> b <|endoftext|> cat</w>",
    "new letters a\u088fb \U000323b0x and a mark that folds to one a\u0345b",
    "supercalifragilistic" * 5 + " aaaaaaaaaaaaaaaaa",
]


@pytest.fixture(scope="module")
def tokenizer():
    return SentenceTokenizer(tokenizer_json(), tiny.TEXT)


@pytest.fixture(scope="module")
def unrepairing():
    rules = replace(tiny.TEXT.tokenizer, repair_text=False)
    return SentenceTokenizer(tokenizer_json(), replace(tiny.TEXT, tokenizer=rules))


def theirs(text):
    return open_clip.tokenize(text)[0].tolist()


@pytest.mark.parametrize("text", AWKWARD, ids=range(len(AWKWARD)))
def test_ids_equal_open_clips(tokenizer, text):
    assert tokenizer.token_ids(text).tolist() == theirs(text)


def test_an_exclamation_mark_can_have_the_paddings_id(tokenizer):
    ids = tokenizer.token_ids("!€ cat").tolist()
    assert ids == theirs("!€ cat")
    assert 0 in ids[: ids.index(49407)]


@settings(max_examples=200)
@given(st.lists(st.text() | st.sampled_from([" ", *" ".join(AWKWARD).split(" ")]), max_size=8).map("".join))
def test_ids_equal_open_clips_on_any_unicode(tokenizer, text):
    assert tokenizer.token_ids(f"a {text}").tolist() == theirs(f"a {text}")


@pytest.mark.parametrize(("words", "is_cut"), [(75, False), (76, True), (5000, True)])
def test_a_long_query_is_cut_with_a_warning(tokenizer, caplog, words, is_cut):
    assert tokenizer.token_ids("cat " * words).tolist() == theirs("cat " * words)
    assert (f"has {words + 2} tokens, and was cut to the model's 77" in caplog.text) == is_cut


@pytest.mark.parametrize("text", ["", " \t\n", "&nbsp;", "\x00\ufeff", "\x1b[0m"])
def test_a_query_with_no_tokens_is_refused(tokenizer, text):
    with pytest.raises(OptionError, match="empty"):
        tokenizer.token_ids(text)


@pytest.mark.parametrize("level", ["amp;", "#38;", "\uff41mp;", "a\0mp;"])
def test_entities_nested_without_end_are_refused(tokenizer, level):
    shallow = f"fish &{level * 10} chips"
    assert tokenizer.token_ids(shallow).tolist() == theirs(shallow)
    with pytest.raises(OptionError, match="HTML escapes"):
        tokenizer.token_ids(f"fish &{level * 500} chips")


def test_only_the_start_of_a_huge_text_is_cleaned(tokenizer, caplog):
    assert tokenizer.token_ids("&amp;amp; " * 200_000).tolist() == theirs("&amp;amp; " * 100)
    assert "has 2,000,000 characters" in caplog.text


def test_bytes_that_are_not_utf_8_are_not_replaced_in_silence(tokenizer, caplog):
    tokenizer.token_ids("caf\udce9")
    assert "not UTF-8" in caplog.text


@settings(max_examples=50)
@given(st.text("aeộêĕñビが한글ऩй ", min_size=1, max_size=40).map("a {}".format))
def test_a_decomposed_query_is_the_composed_one_for_a_tokenizer_that_repairs_nothing(unrepairing, text):
    apart, count = unicodedata.normalize("NFD", text), unrepairing.count_word_tokens
    assert unrepairing.token_ids(apart).tolist() == unrepairing.token_ids(text).tolist()
    assert count_words(apart, count) == count_words(text, count)
