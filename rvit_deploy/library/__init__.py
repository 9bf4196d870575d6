"""A library's catalog and its index."""

from rvit_deploy.library.filters import EVERYTHING, Filter, checked_tags
from rvit_deploy.library.indexing import IndexRun
from rvit_deploy.library.layout import check_marker, is_library
from rvit_deploy.library.library import Library
from rvit_deploy.library.reader import Footage, Hit, LibraryReader, LibraryVideo
from rvit_deploy.library.records import Entry
from rvit_deploy.library.vector_index import require_index
from rvit_deploy.library.writer import LibraryWriter
