import pytest
from hypothesis import given
from hypothesis import strategies as st

from rvit_deploy.model.load import read_blueprint
from rvit_deploy.text.phrases import count_words, find_subject
from rvit_deploy.text.sentences import SentenceTokenizer
from rvit_deploy.text.vocabulary import tokenizer_json


@pytest.fixture(scope="module")
def tokens():
    return SentenceTokenizer(tokenizer_json(), read_blueprint("B/32").text).count_word_tokens


@pytest.mark.parametrize(
    ("text", "words"),
    [
        *((text, 1) for text in ("dog", "a dog", "  The DOG!  ", "ein dog", "tv", "?")),
        ("a red car", 2),
        ("a dog runs on a beach", 3),
        ("一只猫在沙发上睡觉", 3),
        ("a " * 100, 3),
    ],
)
def test_how_much_a_text_says(tokens, text, words):
    assert count_words(text, tokens) == words


@given(text=st.text(st.characters(codec=None), max_size=80))
def test_any_text_lies_between_a_word_and_a_sentence(tokens, text):
    assert 1 <= count_words(text, tokens) <= 3


@pytest.mark.parametrize(
    ("text", "subject"),
    [
        ("A Person walks a dog", "person"),
        ("a big red car, parked", "car"),
        ("a carpet in a room", None),
        ("the sun sets behind a parked car", None),
    ],
)
def test_a_sentences_subject(text, subject):
    assert find_subject(text) == subject
