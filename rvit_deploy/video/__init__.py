"""Decodes video into sampled pictures and motion maps."""

from rvit_deploy.video.clips.cutting import (
    find_cuts,
    suits_browsers,
    write_clip,
    write_segment,
    write_thumbnail,
)
from rvit_deploy.video.decode.decoding import Decoded, Decoder
from rvit_deploy.video.decode.sampling import Sample, Sampler
from rvit_deploy.video.films import film_streams
from rvit_deploy.video.options import FITS, MAX_ROWS, Source, VideoOptions
from rvit_deploy.video.picture.geometry import Axis, Shape, plan_layout
from rvit_deploy.video.picture.scaling import Still
from rvit_deploy.video.pictures import fit_picture, fit_pictures, read_picture
from rvit_deploy.video.reader import READER_VERSION, VideoReader, open_for
from rvit_deploy.video.source.damage import Damage
from rvit_deploy.video.source.packets import VideoPacket, demux
from rvit_deploy.video.source.provenance import (
    describe_source_file,
    has_changed,
    is_same_file,
    other_video,
    recorded_path,
)
from rvit_deploy.video.source.sources import as_sentence, cause_of, naming_errors
from rvit_deploy.video.source.streams import REMEDY, UseGpu, VideoInput
from rvit_deploy.video.source.urls import is_camera, is_url, source_name, url_file_name
