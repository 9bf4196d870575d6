"""Reads the files of public data sets, and scores features against them."""

from rvit_deploy.evaluation.annotations import read_annotations, read_captions, read_predictions
from rvit_deploy.evaluation.classification import Verdict, accuracy, classify, find_videos, has_text_tower
from rvit_deploy.evaluation.retrieval import AcrossVideos, Retrieved, find_features, retrieve
