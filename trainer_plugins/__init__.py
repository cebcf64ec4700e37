"""A per-layer profiler for PyTorch training.

Names load on first use, so that reading a report never imports torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainer_plugins.costs import register_cost
    from trainer_plugins.importing import import_traces
    from trainer_plugins.profiler import LayerProfiler, profile
    from trainer_plugins.report.report import Report
    from trainer_plugins.report.storage import ReportError, load_reports

__version__ = "0.1.0"
__all__ = ["LayerProfiler", "Report", "ReportError", "import_traces", "load_reports", "profile", "register_cost"]

_HOMES = {
    "LayerProfiler": "profiler",
    "profile": "profiler",
    "Report": "report.report",
    "ReportError": "report.storage",
    "load_reports": "report.storage",
    "register_cost": "costs",
    "import_traces": "importing",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
