"""Features and queries, and the files that features are stored in."""

from rvit_deploy.features.calibration import (
    SENTENCE_WORDS,
    USUAL_DISTANCE,
    Bank,
    Calibration,
    unrelated_distance,
)
from rvit_deploy.features.columns import FORMAT_VERSION
from rvit_deploy.features.parquet import require_parquet
from rvit_deploy.features.reading import read_pieces
from rvit_deploy.features.results import GAP_STEPS, Features, Query
from rvit_deploy.features.writing import FORMATS, write_features
