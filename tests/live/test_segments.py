import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rvit_deploy import Features, VideoError
from rvit_deploy.live import into_segments


def part(rows, dropped=0):
    return Features(
        features=np.ones((len(rows), 1)),
        times_seconds=np.array(rows) / 3,
        kinds=["I"] * len(rows),
        metadata={
            "fingerprint": "a",
            "settings": {"fps": 3, "start": 0},
            "live": {"dropped_frames": dropped},
        },
    )


def rows_of(segment):
    return [round(time * 3) for time in segment.times_seconds]


@given(rows=st.sets(st.integers(0, 80), min_size=1), size=st.integers(1, 20), thirds=st.integers(1, 30))
def test_segments_hold_each_row_and_each_drop_once(rows, size, thirds):
    rows = sorted(rows)
    parts = [part(rows[first : first + size], dropped=1) for first in range(0, len(rows), size)]
    segments = list(into_segments(parts, thirds / 3))
    numbers = sorted({row // thirds for row in rows})
    assert list(map(rows_of, segments)) == [[row for row in rows if row // thirds == n] for n in numbers]
    assert sum(segment.metadata["live"]["dropped_frames"] for segment in segments) == len(parts)
    for segment in segments:
        assert segment.end_seconds == pytest.approx(segment.times_seconds[-1] + 1 / 3)


def test_a_segment_comes_when_it_is_full_at_an_outage_and_before_an_error():
    def parts():
        yield part([0, 1, 2])
        assert len(segments) == 1
        yield from (part([3]), None)
        assert len(segments) == 2
        yield part([9])
        raise VideoError("gone")

    segments = []
    with pytest.raises(VideoError, match="gone"):
        segments.extend(map(rows_of, into_segments(parts(), 1)))
    assert segments == [[0, 1, 2], [3], [9]]
