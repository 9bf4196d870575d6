"""The bundle format: a model's contract, its graphs' inputs and outputs, and the folder's reader."""

from rvit_deploy.bundle.architecture import (
    DEFAULT_DROP,
    Activation,
    DropShare,
    PEncoder,
    Reduction,
    ReductionOptions,
    ResizeFilter,
    Role,
    TextConfig,
    TokenizerConfig,
    TransformerConfig,
    VisionConfig,
    check_reduction,
)
from rvit_deploy.bundle.graph_io import (
    Port,
    input_ports,
    output_ports,
    roles,
    state_ports,
    text_port,
    token_rows,
)
from rvit_deploy.bundle.manifest import (
    FORMAT_VERSION,
    Defaults,
    GraphEntry,
    Manifest,
    Preprocessing,
    QualityCalibration,
    from_json,
)
from rvit_deploy.bundle.reader import (
    CALIBRATION,
    DEFAULT_FOLDER,
    LABELS,
    MANIFEST,
    REFERENCE,
    TOKEN_TABLE,
    TOKENIZER,
    Bundle,
    describe_file,
)
from rvit_deploy.bundle.weight_file import Extent, read_extents
