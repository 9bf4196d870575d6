import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rvit_deploy.backends.cpu import HostSlots
from rvit_deploy.bundle import Port
from rvit_deploy.errors import BackendError

SLOTS, BATCH, HEADS, PATCHES, WIDTH, KEPT = 6, 4, 2, 5, 3, 2
PORTS = [Port(name, (HEADS, PATCHES + 1, WIDTH), "float32") for name in ("keys", "values")]
CALLS = st.tuples(
    st.sampled_from(["I", "P", "release"]),
    st.lists(st.integers(0, SLOTS - 1), min_size=1, max_size=BATCH, unique=True),
)


def new_slots():
    return HostSlots(PORTS, slots=SLOTS, batch_size=BATCH, prefix_tokens=1)


def random_state(rng, rows, tokens=PATCHES + 1):
    return rng.random((rows, len(PORTS), HEADS, tokens, WIDTH), np.float32)


@given(st.lists(CALLS, max_size=30))
def test_any_calls_read_what_a_plain_dictionary_holds(calls):
    slots, plain, rng = new_slots(), {}, np.random.default_rng(0)
    for step, named in calls:
        if step == "I":
            state = random_state(rng, len(named))
            plain.update(zip(named, state.copy(), strict=True))
            slots.write(named, state)
        elif step == "release":
            for slot in named:
                plain.pop(slot, None)
                slots.release(slot)
        elif set(named) - set(plain):
            with pytest.raises(BackendError, match="no I step has written"):
                slots.read(named)
        else:
            read = np.stack(list(slots.read(named).values()), 1)
            np.testing.assert_array_equal(read, [plain[slot] for slot in named])
            positions = np.stack([rng.permutation(PATCHES)[:KEPT] for _ in named])
            updates = random_state(rng, len(named), KEPT + 1)
            slots.update(named, positions, updates.swapaxes(0, 1))
            for slot, places, new in zip(named, positions, updates, strict=True):
                for source, token in enumerate([0, *(places + 1)]):
                    plain[slot][:, :, token] = new[:, :, source]
    for slot, state in plain.items():
        np.testing.assert_array_equal(np.concatenate(list(slots.read([slot]).values())), state)


def test_one_slot_may_be_read_for_several_rows():
    slots, state = new_slots(), random_state(np.random.default_rng(0), 2)
    slots.write([0, 1], state)
    np.testing.assert_array_equal(slots.read([0, 0, 1, 1])["values"], state[[0, 0, 1, 1], 1])


@pytest.mark.parametrize("call", ["write", "read", "release", "clear"])
def test_a_batchs_outputs_are_let_go(call):
    slots, rng = new_slots(), np.random.default_rng(0)
    outputs = random_state(rng, 1)
    slots.write([0], outputs)
    alive = weakref.ref(outputs)
    del outputs
    arguments = {"write": ([1], random_state(rng, 1)), "read": ([0],), "release": (0,), "clear": ()}
    getattr(slots, call)(*arguments[call])
    assert alive() is None
