"""Reads the files of public data sets, and scores features against them."""

from rvit_deploy.evaluation.across_videos import retrieve_across
from rvit_deploy.evaluation.annotations import read_annotations
from rvit_deploy.evaluation.captions import read_captions
from rvit_deploy.evaluation.classification import Verdict, accuracy, classify, find_videos
from rvit_deploy.evaluation.predictions import read_predictions
from rvit_deploy.evaluation.queries import has_text_tower
from rvit_deploy.evaluation.retrieval import Retrieved, find_features, retrieve
