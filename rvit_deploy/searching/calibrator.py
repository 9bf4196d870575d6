"""Gives a confidence to text vectors that were made elsewhere, as by the service's /v1/embeddings."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from rvit_deploy.bundle import Bundle
from rvit_deploy.encoder import Encoder
from rvit_deploy.errors import OptionError
from rvit_deploy.features import Query
from rvit_deploy.options import FilePath
from rvit_deploy.runtime import QueryMaker
from rvit_deploy.utils import Floats


class Calibrator:
    """Turns a text's vector into the Query that `Encoder.encode_text` would give. Threads may share it.

    Args:
        bundle: The one that made the vectors. By default `RVIT_BUNDLE`, or the only one in `engines/`.
        embed: Gives the vectors of a list of texts. A short query or one about a person needs a few more
            vectors than its own. With `embed`, no model is loaded for them.

    Raises:
        BundleError: The bundle is missing, damaged or from a later release.
    """

    def __init__(
        self, bundle: FilePath | None = None, *, embed: Callable[[list[str]], ArrayLike] | None = None
    ) -> None:
        self._maker = _Maker(Bundle(bundle), embed)

    def query(self, vector: ArrayLike, text: str) -> Query:
        """The query for a text, from its vector.

        Raises:
            OptionError: The vector is not one of this model's size, or the text is empty.
        """
        if not isinstance(text, str) or not text.strip():
            raise OptionError(f"The text cannot be {text!r}. Give the one that the vector was made from.")
        return self._maker.from_vector(text, vector)


class _Maker(QueryMaker):
    def __init__(self, bundle: Bundle, embed: Callable[[list[str]], ArrayLike] | None) -> None:
        super().__init__(bundle, None)  # type: ignore[arg-type]  # only `vectors` uses a batcher
        self._embed = embed

    def from_vector(self, text: str, vector: ArrayLike) -> Query:
        (unit,) = self._checked([vector], 1)
        return self._query(text, unit, self._calibrate(text, unit))

    def vectors(self, texts: list[str]) -> Floats:
        if self._embed is None:
            return self._encoder.pipeline.queries.vectors(texts)
        return self._checked(self._embed(texts), len(texts))

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self._bundle.folder, backend="cpu")

    def _checked(self, vectors: object, count: int) -> Floats:
        size = self._manifest.vision.feature_size
        try:
            rows = np.array(vectors, np.float32)
            lengths = np.linalg.norm(rows, axis=-1, keepdims=True)
            if rows.shape == (count, size) and ((lengths > 0) & (lengths < np.inf)).all():
                return rows / lengths  # type: ignore[no-any-return]
        except (TypeError, ValueError):
            pass
        raise OptionError(f"Each text's vector must be {size} finite numbers. Use the bundle that made it.")
