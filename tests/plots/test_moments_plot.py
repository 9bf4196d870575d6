from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest

from rvit_deploy import Encoder
from rvit_deploy.grounding import answer, compare_pieces
from rvit_deploy.plots import moments
from tests import tiny


@pytest.fixture(scope="module")
def plot(residual_bundle):
    with Encoder(residual_bundle, backend="cpu", threads=1) as encoder:
        clips = [encoder.encode_frames(tiny.changing_frames(6, seed=seed)) for seed in range(3)]
        query = encoder.encode_text("a cat")[0]

    def draw(path, texts, names):
        videos = [
            replace(clip, metadata=clip.metadata | {"source": name})
            for clip, name in zip(clips, names, strict=False)
        ]
        rows = np.concatenate([video.features for video in videos])
        queries = [
            replace(query, text=text, vector=rows[5 * at % len(rows)]) for at, text in enumerate(texts)
        ]
        answers = answer((compare_pieces([video], queries) for video in videos), queries, top=5, curves=True)
        moments.plot_moments(answers, path)
        return answers

    return draw


def titles(svg):
    """matplotlib writes each text as a comment before its outlines."""
    parser = ElementTree.XMLParser(target=ElementTree.TreeBuilder(insert_comments=True))
    comments = ElementTree.parse(svg, parser).iter(ElementTree.Comment)
    return [comment.text.strip() for comment in comments if '" in ' in comment.text]


@pytest.mark.parametrize("suffix", [".svg", ".pdf", ".png"])
def test_any_query_and_file_name_can_be_drawn(plot, tmp_path, suffix):
    path = tmp_path / f"plot{suffix}"
    plot(path, ["a\x01\x1b caf\udce9 \uffff <猫> & $", "猫" * 200], ["b\x02\udcff.mp4"])
    assert path.stat().st_size > 1000
    if suffix == ".svg":
        odd, long = titles(path)
        assert odd == r'"a\x01\x1b caf\udce9 \uffff &lt;猫&gt; &amp; $" in b\x02\udcff.mp4'
        assert "猫" * 20 in long


def test_many_queries_get_one_curve_each_up_to_a_limit(plot, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(moments, "_MOST_CURVES", 5)
    answers = plot(tmp_path / "plot.svg", [f"query {at}" for at in range(7)], ["a.mp4", "b.mp4", "c.mp4"])
    expected = [f'"{each.query.text}" in {each.moments[0].video}' for each in answers[:5]]
    assert sorted(titles(tmp_path / "plot.svg")) == expected
    assert "first 5 of the 7 queries" in caplog.text
