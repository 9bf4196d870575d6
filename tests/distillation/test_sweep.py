import csv

import pytest
from click.testing import CliRunner

from benchmarks import sweep

pytestmark = pytest.mark.slow


def test_the_sweep_measures_each_setting(distill, model, videos, tmp_path, monkeypatch):
    assert distill("--reduction", "resize", "--hold-out", 0, "--epochs", 1).code == 0
    (tmp_path / "truth.txt").write_text("a 0 9##a cat\nb 0 0.1##a dog\n")
    flags = f"--checkpoint {tmp_path}/out.pt --annotations {tmp_path}/truth.txt -o {tmp_path}"
    settings = (
        f"--backbone {model[1]} --interleave 1 --interleave 2 --fps 2 --fps 4 --backend cpu --threads 1"
    )
    arguments = [str(videos / "a.mp4"), str(videos / "b.mp4"), *flags.split(), *settings.split()]
    # Each moment is its whole video, which hits a's window and misses b's.
    monkeypatch.setattr("rvit_deploy.grounding.presets.threshold", lambda scores, preset: -1)
    assert CliRunner().invoke(sweep.main, arguments, catch_exceptions=False).exit_code == 0

    with (tmp_path / "sweep.csv").open() as stream:
        rows = {(int(row["interleave"]), float(row["fps"])): row for row in csv.DictReader(stream)}
    assert {key: row["reduction"] for key, row in rows.items()} == {
        (n, fps): "resize" if n else "" for n in (0, 1, 2) for fps in (2, 4)
    }
    cost, cosine = (
        {key: float(row[name]) for key, row in rows.items()} for name in ("gmacs_per_second", "cosine")
    )
    assert cost[0, 4] == pytest.approx(2 * cost[0, 2], rel=0.01)
    assert cost[0, 4] > cost[1, 4] > cost[2, 4]
    assert cosine[0, 4] == pytest.approx(1)
    assert cosine[0, 4] > cosine[1, 4] > cosine[2, 4]
    assert {row["recall"] for row in rows.values()} == {"50.0"}
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")
