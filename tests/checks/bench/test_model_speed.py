import json
import weakref
from functools import partial

import numpy as np
import pytest
import torch

from rvit_deploy import Encoder
from rvit_deploy.backends.torch.eager import EagerBackend
from rvit_deploy.bundle import Bundle
from rvit_deploy.checks.timing import Timing, batch_calls, plan_frames, time_in_turns
from rvit_deploy.model.rebuild import rebuild_vision
from rvit_deploy.model.towers import ViT
from tests.tiny import changing_frames


@pytest.mark.parametrize("interleave", [0, 2])
def test_the_eager_rival_does_the_same_work(bundle, interleave):
    pictures, manifest = changing_frames(12), Bundle(bundle).manifest
    frames = plan_frames(pictures, 12, manifest.vision, kept=manifest.kept_patches, interleave=interleave)
    eager = EagerBackend(rebuild_vision(Bundle(bundle)), precision="fp32", batch_size=4)
    with batch_calls(eager, manifest.vision) as split:
        batches = [call() for call in split(frames, 4)]
    assert [len(batch) for batch in batches] == [4, 4, 4]
    with Encoder(bundle, backend="cpu") as encoder:
        expected = encoder.encode_frames(pictures, interleave=interleave, keep="change").features
    np.testing.assert_allclose(np.concatenate(batches), expected, atol=1e-4)


def test_contenders_take_turns_after_an_untimed_round():
    order = []
    timings = time_in_turns({name: [partial(order.append, name)] for name in "ab"}, rounds=2)
    assert "".join(order) == "abbaab"
    assert [len(timing.rounds) for timing in timings.values()] == [2, 2]


def test_a_slow_spell_that_hits_both_leaves_the_ratio():
    ours, theirs = Timing([[1, 1], [5, 5], [1, 1]]), Timing([[3, 3], [15, 15], [9, 9]])
    assert (ours.speed_up_over(theirs), ours.round_seconds, ours.call_seconds(50)) == (3, 2, 1)


def test_bench_streams_accounts_for_every_frame(cli, cached_bundle):
    result = cli(
        "bench", "--bundle", cached_bundle, "--backend", "cpu", "--streams", "2", "--seconds", "1", "--json"
    )
    assert [each["frames"] + each["dropped_frames"] for each in json.loads(result.out)["each"]] == [3, 3]


def test_bench_reports_four_contenders_for_each_batch_size(cli, cached_bundle, tmp_path):
    plot = tmp_path / "speed.svg"
    result = cli(
        "bench",
        "--bundle",
        cached_bundle,
        "--backend",
        "cpu",
        "--batch-size",
        "4,1",
        "--rounds",
        "2",
        "--json",
        "--plot",
        plot,
    )
    rows = json.loads(result.out)["results"]
    assert [(row["batch_size"], row["model"], row["backend"]) for row in rows] == [
        (size, model, backend)
        for size in (1, 4)
        for model in ("full ViT", "ResidualViT")
        for backend in ("eager", "cpu")
    ]
    assert all(row["p50_ms"] <= row["p99_ms"] for row in rows)
    assert "ResidualViT, cpu fp32" in plot.read_text()


def test_bench_times_siglip_against_transformers(cli, siglip_bundle):
    result = cli(
        "bench", "--bundle", siglip_bundle, "--backend", "cpu", "--batch-size", 3, "--rounds", 1, "--json"
    )
    first, *others = json.loads(result.out)["results"]
    assert (first["model"], first["backend"], first["speed_up"]) == ("full ViT", "transformers", 1)
    assert [row["backend"] for row in others] == ["eager", "cpu"] * 2


def test_the_full_pass_keeps_no_earlier_layers_keys(siglip_bundle):
    vit, keys, alive = rebuild_vision(Bundle(siglip_bundle)), [], []
    for block in vit.blocks:
        block.register_forward_hook(lambda _, __, outputs: keys.append(weakref.ref(outputs[1])))
    vit.post_norm.register_forward_hook(lambda *_: alive.extend(each() is not None for each in keys))
    vit(torch.from_numpy(np.stack(changing_frames(1))))
    assert alive == [False, False, True]


def test_the_eager_rival_holds_only_the_slots_that_are_used(cached_bundle):
    eager = EagerBackend(rebuild_vision(Bundle(cached_bundle)), precision="fp32", batch_size=192)
    for slots in ([0], [2, 1]):
        eager.submit("I", {"pixels": list(changing_frames(len(slots)))}, slots)
    assert {len(pool) for pool in eager._pool} == {3}


def test_a_batch_size_that_does_not_fit_costs_only_its_own_rows(cli, flags, monkeypatch):
    def forward(vit, pixels, plain=ViT.forward):
        if len(pixels) > 3:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return plain(vit, pixels)

    monkeypatch.setattr(ViT, "forward", forward)
    result = cli("bench", *flags, "--batch-size", "3,6", "--rounds", 1, "--json")
    report = json.loads(result.out)
    assert ([row["batch_size"] for row in report["results"]], report["skipped_batch_sizes"]) == ([3] * 4, [6])
    assert "Batch size 6 does not fit" in result.err
    result = cli("bench", *flags, "--batch-size", 6, "--rounds", 1)
    assert (result.code, result.out) == (1, "")
    assert "No batch size fits" in result.err
