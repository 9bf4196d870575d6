"""Frees a PyAV filter graph at once.

A graph and its filters refer to each other, and it has no close(). Its megabytes are hidden from the garbage
collector, which would let hundreds of graphs pile up. The containers that hold the cycle are private to a
compiled class, so only `gc` can reach them. tests/video/test_resources.py fails if this stops working.
"""

import gc


def break_cycles(graph: object) -> None:
    for held in gc.get_referents(graph):
        if isinstance(held, dict | list):
            held.clear()
