"""The published SigLIP weights and vocabularies. tests/cli/test_demo.py checks SigLIP 2's exported graphs."""

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.parity import SIGLIP_SENTENCES, SIGLIPS, clip_frames, siglip_features
from rvit_deploy.errors import DownloadError
from rvit_deploy.model.load import load_backbone, read_blueprint
from rvit_deploy.text.sentences import SentenceTokenizer
from tests.tiny import cosines

pytestmark = pytest.mark.slow


def fetched(load, name):
    try:
        return load(name)
    except DownloadError as error:
        pytest.skip(f"needs {name}: {error}")


@pytest.fixture(scope="module", params=SIGLIPS.values())
def tokenizers(request):
    blueprint = fetched(read_blueprint, request.param)
    ours = SentenceTokenizer(blueprint.read_vocabulary(), blueprint.text)
    return ours, transformers.AutoTokenizer.from_pretrained(request.param)


WORDS = st.text(
    st.characters(categories=["Lu", "Ll", "Lo", "Nd", "P", "Sm"], max_codepoint=0x9FFF), min_size=1
)


@settings(max_examples=200)
@given(st.lists(WORDS | st.sampled_from(SIGLIP_SENTENCES).map(str.strip), max_size=6))
def test_token_ids_equal_transformers(tokenizers, words):
    ours, theirs = tokenizers
    text = " ".join(["A", *words])
    expected = theirs(text.lower(), padding="max_length", max_length=64, truncation=True).input_ids
    assert ours.token_ids(text).tolist() == expected


def test_the_first_siglip_gives_transformers_features():
    backbone, frame = fetched(load_backbone, SIGLIPS["siglip"]), clip_frames()[0]
    images, texts = siglip_features(SIGLIPS["siglip"], [frame], SIGLIP_SENTENCES)
    (tokens,) = backbone.sentence_tokenizer().batch(SIGLIP_SENTENCES).values()
    assert cosines(backbone.vision(torch.from_numpy(frame)[None]), images).min() > 0.99999
    assert cosines(backbone.text(torch.from_numpy(tokens)), texts).min() > 0.99999
