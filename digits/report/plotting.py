"""Imports matplotlib regardless of MPLBACKEND.

A notebook exports a backend that another environment may lack, and importing matplotlib then
fails. Report figures need no backend, and the notebook's backend is restored for its own plots.
"""

import os
import sys
from contextlib import suppress

_backend = None if "matplotlib" in sys.modules else os.environ.pop("MPLBACKEND", None)
try:
    import matplotlib
finally:
    if _backend is not None:
        os.environ["MPLBACKEND"] = _backend
if _backend:
    with suppress(ValueError):
        matplotlib.rcParams["backend"] = _backend

from matplotlib import colors, style, ticker  # noqa: E402
from matplotlib.axes import Axes  # noqa: E402
from matplotlib.figure import Figure  # noqa: E402

__all__ = ["Axes", "Figure", "colors", "matplotlib", "style", "ticker"]
