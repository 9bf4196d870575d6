"""From features and a query to ranked moments, in NumPy."""

from rvit_deploy.grounding.events import MAX_SECONDS, MIN_SECONDS, Detector, Occurrence, Reason, Rule
from rvit_deploy.grounding.metrics import RANKS, THRESHOLDS, Span, recall, temporal_iou
from rvit_deploy.grounding.moments import WEAK, Curve, Grounded, Moment, check_min_confidence, is_weak, merit
from rvit_deploy.grounding.presets import RULES, Preset, PresetName, find_preset, preset_options, threshold
from rvit_deploy.grounding.ranking import (
    PLOTTED_VIDEOS,
    Answer,
    Ranked,
    Ranking,
    answer,
    ground,
    search_features,
)
from rvit_deploy.grounding.similarity import OtherModelError, Similarity, compare, compare_pieces
