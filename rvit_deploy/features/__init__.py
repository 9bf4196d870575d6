"""Features and queries, and the files that features are stored in."""

from rvit_deploy.features.calibration import (
    SENTENCE_WORDS,
    USUAL_DISTANCE,
    Bank,
    Calibration,
    unrelated_distance,
)
from rvit_deploy.features.formats import FORMAT_VERSION, FORMATS, require_parquet
from rvit_deploy.features.results import (
    GAP_STEPS,
    PIECE_ROWS,
    Features,
    Query,
    read_metadata,
    read_pieces,
    write_features,
)
