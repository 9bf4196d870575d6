"""Helpers that know nothing of video or models."""

from rvit_deploy.utils.arrays import (
    Array,
    Floats,
    Indices,
    Pixels,
    load_arrays,
    map_array,
    read_array,
    read_header,
)
from rvit_deploy.utils.atomic_writes import (
    check_writable,
    clear_leftovers,
    held_file,
    ignores_case,
    is_disk_fault,
    staged_file,
    staged_folder,
)
from rvit_deploy.utils.log import logger
from rvit_deploy.utils.machine import require_export, require_extra, usable_cores, usable_memory_bytes
from rvit_deploy.utils.sample_video import SAMPLE_VIDEO, SCENES
from rvit_deploy.utils.suffixes import ARRAY_SUFFIX, FEATURES_SUFFIX, SEARCHABLE_SUFFIXES, VIDEO_SUFFIXES
from rvit_deploy.utils.threads import (
    POLL_SECONDS,
    ClosableQueue,
    DaemonPool,
    in_background,
    result_of,
    stopping_on_signals,
)
from rvit_deploy.utils.times import utc_text
from rvit_deploy.utils.validation import (
    MAX_BATCH_SIZE,
    check,
    check_choice,
    check_count,
    check_number,
    check_threads,
    lowered,
)
