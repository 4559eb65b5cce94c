"""whynan finds the root cause of NaNs in training. Importing it imports no framework."""

from whynan import _core
from whynan._check import check
from whynan._precision import precision
from whynan._report import NumericError, Report
from whynan._stats import Stats, stats
from whynan._watch import watch

__all__ = ["NumericError", "Report", "Stats", "__version__", "check", "precision", "stats", "watch"]

__version__: str = _core.version()
