import pytest
from hypothesis import given
from hypothesis import strategies as st

from rvit_deploy.live.sampler import LiveClock


@pytest.mark.parametrize(
    ("frames", "expected"),
    [
        pytest.param([(50, 7), (51, 7), (52, 9.5)], [0, 1, 2], id="jitter is ignored"),
        pytest.param([(50, 7), (80, 37)], [0, 30], id="a true gap stays"),
        pytest.param([(50, 7), (9e4, 8), (9e4 + 1, 8)], [0, 1, 2], id="a leap is a reset"),
        pytest.param([(50, 7), (0, 12), (1, 12)], [0, 5, 6], id="so is a fall"),
        pytest.param([(50, 7), (51, 8), (9e4, 9), (53, 10), (54, 11)], [0, 1, 2, 3, 4], id="one stray"),
        pytest.param([(50, 7), (49.5, 7), (51, 8)], [0, 0, 1], id="a small step back"),
        pytest.param([(None, 7), (None, 7.5)], [0, 0.5], id="no timestamps"),
        pytest.param(
            [(50, 7), None, (50, 27), (51, 27)], [0, 20, 21], id="an outage lasts as long as it did"
        ),
    ],
)
def test_frames_of_a_timestamp_and_an_arrival_are_placed(frames, expected):
    clock = LiveClock()
    placed = [clock.place(*frame) if frame else clock.disconnect() for frame in frames]
    assert [seconds for seconds in placed if seconds is not None] == expected


@given(st.lists(st.tuples(st.none() | st.floats(-1e9, 1e9), st.floats(0, 100), st.booleans())))
def test_no_timestamp_turns_the_clock_back_or_throws_it_far_ahead(frames):
    clock, arrived, previous = LiveClock(), 0.0, 0.0
    for stamp, passed, lost in frames:
        arrived += passed
        if lost:
            clock.disconnect()
        seconds = clock.place(stamp, arrived)
        assert previous <= seconds <= max(previous + passed + 10, arrived) + 1e-3
        previous = seconds


@pytest.mark.parametrize("rate", [0.9999, 1.0001])
def test_a_camera_whose_clock_drifts_stays_near_the_hosts_for_days(rate):
    clock = LiveClock()
    errors = [clock.place(seconds * rate, seconds) - seconds for seconds in range(0, 3 * 86400, 60)]
    assert max(map(abs, errors)) < 1.1  # left alone, it would be 26 s out
