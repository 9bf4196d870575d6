import gc
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rvit_deploy import Encoder
from rvit_deploy.backends import cpu, open_session
from rvit_deploy.backends.cpu import run_parts, split_rows
from rvit_deploy.bundle import Bundle
from tests import tiny
from tests.backend_double import PATIENCE, eventually


def session_of(path, threads):
    bundle = Bundle(path)
    return open_session(bundle, bundle.graph("i", "fp32"), threads)


def pixel_parts(count):
    return [{"pixels": frame[None]} for frame in tiny.changing_frames(count)]


@given(rows=st.integers(1, 300), tokens=st.integers(1, 600), threads=st.integers(1, 64), alone=st.booleans())
def test_the_parts_hold_each_row_once_and_give_every_thread_enough(rows, tokens, threads, alone):
    at_once = 1 if alone else threads
    parts = [range(rows)[part] for part in split_rows(rows, tokens, threads=threads, at_once=at_once)]
    assert [row for part in parts for row in part] == list(range(rows))
    assert max(map(len, parts)) - min(map(len, parts)) <= 1
    assert len(parts) == 1 or (len(parts) >= at_once and len(parts[0]) * tokens * at_once >= 192 * threads)


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_each_part_gets_what_it_gets_alone(residual_bundle, threads):
    session, parts = session_of(residual_bundle, threads), pixel_parts(11)
    alone = [session.run(None, part) for part in parts]
    for count in range(1, len(parts) + 1):
        np.testing.assert_allclose(run_parts(session, parts[:count], threads), alone[:count], atol=1e-6)


def test_the_sessions_own_threads_take_parts(residual_bundle, monkeypatch):
    deliver, takers = cpu._Run._deliver, set()
    monkeypatch.setattr(
        cpu._Run, "_deliver", lambda *given: takers.add(threading.get_ident()) or deliver(*given)
    )
    run_parts(session_of(residual_bundle, 2), pixel_parts(4), 2)
    assert len(takers) == 1
    assert threading.get_ident() not in takers


@pytest.mark.parametrize("place", range(4))
@pytest.mark.parametrize(
    ("bad", "message"),
    [({"pixels": np.zeros((1, 5, 5, 3), np.uint8)}, "invalid dimensions"), ({}, "missing")],
)
def test_a_part_that_fails_fails_the_call_and_not_the_session(residual_bundle, place, bad, message):
    session, parts = session_of(residual_bundle, 2), pixel_parts(4)
    with pytest.raises(Exception, match=message):
        run_parts(session, [*parts[:place], bad, *parts[place + 1 :]], 2)
    assert len(run_parts(session, parts, 2)) == 4


def test_the_outputs_are_freed_without_the_garbage_collector(residual_bundle):
    session = session_of(residual_bundle, 2)
    gc.disable()
    try:
        outputs = [weakref.ref(part[0]) for part in run_parts(session, pixel_parts(6), 2)]
        eventually(lambda: all(output() is None for output in outputs))
    finally:
        gc.enable()


@pytest.mark.parametrize("name", ["residual_bundle", "cached_bundle"])
def test_groups_that_are_split_keep_their_own_state(request, name, monkeypatch):
    frames, results = tiny.changing_frames(50), []
    for least_tokens in (10**6, 1):
        monkeypatch.setattr(cpu, "_LEAST_TOKENS", least_tokens)
        with Encoder(request.getfixturevalue(name), backend="cpu", threads=3) as encoder:
            results.append(encoder.encode_frames(frames, keep="change").features)
    np.testing.assert_allclose(*results, atol=1e-5)


def test_a_process_may_close_or_end_straight_after_a_split_batch(cached_bundle):
    script = """
import sys, numpy, rvit_deploy
for closes in [True] * 10 + [False]:
    encoder = rvit_deploy.Encoder(sys.argv[1], backend="cpu", threads=4)
    encoder.encode_frames(numpy.zeros((24, 64, 64, 3), "uint8"), interleave=0)
    if closes:
        encoder.close()
"""
    ended = subprocess.run(
        [sys.executable, "-c", script, cached_bundle], capture_output=True, timeout=PATIENCE
    )
    assert ended.returncode == 0, ended.stderr


def test_encoders_of_another_thread_are_freed_while_the_main_one_only_waits(cached_bundle):
    script = """
import sys, threading, numpy, psutil, rvit_deploy
def work():
    for _ in range(4):
        with rvit_deploy.Encoder(sys.argv[1], backend="cpu", threads=4) as encoder:
            encoder.encode_frames(numpy.zeros((24, 64, 64, 3), "uint8"), interleave=0)
        print(psutil.Process().num_threads())
thread = threading.Thread(target=work)
thread.start()
thread.join()
"""
    output = subprocess.check_output([sys.executable, "-c", script, cached_bundle], timeout=PATIENCE)
    first, _, _, last = map(int, output.split())
    assert last < first + 3  # each session that stayed would keep three threads
