"""How a run tells its caller where it is."""

from collections.abc import Callable
from typing import TypeAlias

# Called with the name of the present phase, its steps that are done, and all its steps.
Progress: TypeAlias = Callable[[str, int, int], object]
