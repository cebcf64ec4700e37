"""The page's own files, and the chart library of the installed plotly package."""

from importlib.util import find_spec
from pathlib import Path

_WEB = Path(__file__).parent.parent / "web"


def web_files() -> dict[str, str]:
    """The modules and the style sheet, by their paths below `web/`."""
    paths = sorted(path for path in _WEB.rglob("*") if path.suffix in (".js", ".css"))
    return {path.relative_to(_WEB).as_posix(): path.read_text(encoding="utf-8") for path in paths}


def plotly_script() -> bytes:
    """`plotly.min.js`, found without importing plotly."""
    spec = find_spec("plotly")
    if spec is None or spec.origin is None:
        raise ImportError("The charts need plotly: pip install plotly")
    return (Path(spec.origin).parent / "package_data" / "plotly.min.js").read_bytes()
