import pytest

from rvit_deploy import Calibrator, Encoder, OptionError, ground
from tests import tiny


def test_a_vector_from_elsewhere_gets_the_confidence_of_its_text(residual_bundle):
    def embed(texts):
        return [query.vector.tolist() for query in encoder.encode_text(texts)]

    with Encoder(residual_bundle, backend="cpu", threads=1) as encoder:
        features = encoder.encode_frames(tiny.changing_frames(6), keep="change")
        for calibrator in (Calibrator(residual_bundle), Calibrator(residual_bundle, embed=embed)):
            for text in ("cat", "a person walks up the driveway"):
                queries = calibrator.query(embed([text])[0], text), encoder.encode_text(text)[0]
                ours, theirs = ([each.confidence for each in ground(features, query)] for query in queries)
                assert ours == pytest.approx(theirs, abs=1e-4)
    for wrong in ([1, 0], "cat", [0] * features.features.shape[1]):
        with pytest.raises(OptionError, match="finite numbers"):
            calibrator.query(wrong, "cat")
