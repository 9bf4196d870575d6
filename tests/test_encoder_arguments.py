import numpy as np
import pytest

from rvit_deploy import Encoder, OptionError


def test_a_wrong_kind_of_argument_is_named(residual_bundle):
    picture = np.zeros((8, 8, 3), np.uint8)
    with Encoder(residual_bundle, backend="cpu", threads=1) as encoder:
        for call, cause in (
            (lambda: encoder.encode("a.mp4", progress=True), "progress cannot be True"),
            (lambda: encoder.encode_frames(picture), "Put it in a list"),
            (lambda: encoder.encode_image(picture), "Put it in a list"),
            (lambda: encoder.encode_text(b"cat"), "not bytes"),
            (lambda: Encoder(3), "bundle cannot be 3"),
            (lambda: Encoder("a\0b"), "bundle cannot be"),
        ):
            with pytest.raises(OptionError, match=cause):
                call()
