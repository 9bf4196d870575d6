"""What `/metrics` reports, besides what prometheus_client knows of the process."""

from prometheus_client import Counter, Gauge, Histogram

requests = Counter("rvit_requests", "Finished requests.", ["route", "status"])
request_seconds = Histogram(
    "rvit_request_seconds",
    "From the header to the end of the reply, for requests that succeed.",
    ["route"],
    buckets=(0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000),
)
admitted = Gauge("rvit_requests_admitted", "Requests that hold a place.", ["queue"])
active = Gauge("rvit_requests_active", "Requests being encoded.", ["queue"])
frames = Counter("rvit_frames", "Frames of finished videos.", ["kind"])
video_seconds = Counter("rvit_video_seconds", "Length of finished videos.")
