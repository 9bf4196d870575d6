"""Streaming: features from cameras, pipes and pushed frames, while the video is still arriving.

A camera's packets pass through three threads: `connection` receives them, `camera` decodes and samples
them, and the caller's own thread, in `stream`, plans the samples and collects their rows.
"""

from rvit_deploy.live.push import PushStream
from rvit_deploy.live.segments import into_segments, segment_paths
from rvit_deploy.live.stream import Stream, is_live, parts_and_outages, take_stills
