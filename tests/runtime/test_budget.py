"""The quality schedule's cap on the cost, through the encoder."""

import numpy as np
import pytest

from rvit_deploy import Encoder, Features, OptionError
from rvit_deploy.utils import SAMPLE_VIDEO
from tests import tiny


@pytest.fixture(scope="module")
def encoder(cached_bundle):
    with Encoder(cached_bundle, backend="cpu", threads=1) as encoder:
        yield encoder


@pytest.mark.parametrize("budget", [0.15, 0.4])
def test_a_budget_caps_the_cost_and_the_joined_parts_agree(encoder, budget):
    whole = encoder.encode(SAMPLE_VIDEO, quality=1, budget=budget)
    assert whole.metadata["cost"] == pytest.approx(np.mean(whole.kinds == "I"))
    assert budget - 0.02 <= whole.metadata["cost"] <= budget
    joined = Features.concatenate(encoder.stream(SAMPLE_VIDEO, quality=1, budget=budget))
    np.testing.assert_allclose(joined.features, whole.features, atol=1e-5)


def test_adaptive_is_the_quality_schedule_with_a_budget_of_a_half(encoder):
    adaptive = encoder.encode(SAMPLE_VIDEO, schedule="adaptive", quality=1)
    assert adaptive.metadata["cost"] == pytest.approx(0.5)
    np.testing.assert_array_equal(adaptive.kinds, encoder.encode(SAMPLE_VIDEO, budget=0.5, quality=1).kinds)


def test_a_gap_gets_a_pass_whatever_the_budget(encoder):
    with encoder.open_stream(budget=0.01) as stream:
        parts = [stream.push(tiny.changing_frames(1)[0], time_seconds=at / 3) for at in (0, 1, 2, 3, 9, 10)]
    assert "".join(Features.concatenate(parts).kinds) == "ISSSIS"


@pytest.mark.parametrize(
    "options",
    [
        {"schedule": "fixed", "budget": 0.5},
        {"schedule": "adaptive", "interleave": 2},
        {"schedule": "clever"},
        *({"budget": budget} for budget in (0, 1.5, float("nan"), "0.5", True)),
    ],
)
def test_a_bad_option_is_named_by_its_field(encoder, options):
    with pytest.raises(OptionError) as raised:
        encoder.encode(SAMPLE_VIDEO, **options)
    assert raised.value.option == list(options)[-1]
