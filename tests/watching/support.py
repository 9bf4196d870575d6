"""Films in which a picture comes and goes, and a webhook's receiver on loopback."""

import json
import re
import threading
from contextlib import contextmanager
from functools import cache

import av

from rvit_deploy.utils import SAMPLE_VIDEO
from tests.live.servers import read_request, serving
from tests.video import clips

RATE = 6
EMPTY, VAN, OTHER = 0, 1, 3


@cache
def scenes(width=96, height=64):
    """The first picture of each of the sample video's four scenes."""
    with av.open(str(SAMPLE_VIDEO)) as container:
        firsts = {}
        for frame in container.decode(video=0):
            if frame.time // 8 not in firsts:
                firsts[frame.time // 8] = frame.to_ndarray(width=width, height=height, format="rgb24")
    return list(firsts.values())


def film(path, *spans, rate=RATE, size=(96, 64), **keywords):
    """Each span is (seconds, scene)."""
    frames = [scenes(*size)[scene] for seconds, scene in spans for _ in range(round(seconds * rate))]
    return clips.write(path, frames, rate=rate, **keywords)


@contextmanager
def receiver(*replies):
    """Gives each reply in turn, and then 200. One is a status, or a function that is called in its place.

    The result has `url`, the `heads` of all requests, and the bodies that were `accepted`.
    """
    script, lock = list(replies), threading.Lock()

    def handle(reader, writer):
        head = read_request(reader)
        body = reader.read(int(re.search(r"(?i)content-length: (\d+)", head)[1]))
        with lock:
            server.heads.append(head)
            reply = script.pop(0) if script else 200
        if callable(reply):
            return reply(reader, writer)
        if reply == 200:
            server.accepted.append(json.loads(body))
        return writer.write(b"HTTP/1.1 %d X\r\nLocation: /other\r\nContent-Length: 0\r\n\r\n" % reply)

    with serving(handle) as server:
        server.heads, server.accepted, server.url = [], [], f"http://{server.address}/hook"
        yield server
