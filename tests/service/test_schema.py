"""RVIT_FUZZ_EXAMPLES=500 makes a long run of it."""

import os

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.specs.openapi import checks

from tests.service.running import EMBED, MAX_WAIT_SECONDS, SEARCH, TEXTS

CHECKS = [
    schemathesis.checks.not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
]


@pytest.fixture(scope="module")
def schema(server):
    loaded = schemathesis.openapi.from_dict(server.request("GET", "/openapi.json").json())
    loaded.validate()
    return loaded


def test_the_routes(schema):
    library = ["search", "search/image", "session", "videos", "filters"]
    parts = "", "/file", "/thumbnail", "/clip", "/full-clip", "/playlist.m3u8", "/segment.ts"
    library += [f"videos/{{video_id}}{part}" for part in parts]
    others = {EMBED, SEARCH, TEXTS, "/health/live", "/health/ready", "/metrics"}
    assert set(schema) == others | {f"/v1/library/{route}" for route in library}


@pytest.mark.parametrize("mode", list(GenerationMode))
@pytest.mark.parametrize("route", [EMBED, SEARCH, TEXTS, "/v1/library/search", "/v1/library/search/image"])
def test_schemathesis_finds_no_500(server, schema, short_video, route, mode):
    examples = int(os.environ.get("RVIT_FUZZ_EXAMPLES", 12))

    @settings(max_examples=examples, suppress_health_check=list(HealthCheck))
    @given(schema[route]["POST"].as_strategy(generation_mode=mode), st.integers(0, 3))
    def run(case, real):
        # Random bytes are never a video, and would leave the options untried.
        if real and isinstance(case.body, dict) and "file" in case.body:
            case.body["file"] = short_video
        case.call_and_validate(
            base_url=server.url, headers=server.auth, checks=CHECKS, timeout=MAX_WAIT_SECONDS
        )

    run()
