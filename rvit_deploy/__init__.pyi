from .batch.encoding import encode_folder as encode_folder
from .checks.verify import verify as verify
from .encoder import Encoder as Encoder
from .errors import BackendError as BackendError
from .errors import BundleError as BundleError
from .errors import FeaturesError as FeaturesError
from .errors import OptionError as OptionError
from .errors import OutputError as OutputError
from .errors import RvitError as RvitError
from .errors import VideoError as VideoError
from .export.workflow import export_bundle as export_bundle
from .features.results import Features as Features
from .features.results import Query as Query
from .grounding.moments import Moment as Moment
from .grounding.ranking import ground as ground
from .library.library import Library as Library
from .library.reader import Hit as Hit
from .runtime.decoder_pool import EncodeResult as EncodeResult
from .searching.calibrator import Calibrator as Calibrator
from .searching.workflow import search as search
from .watching.source import Event as Event
from .watching.workflow import watch as watch

__version__: str
