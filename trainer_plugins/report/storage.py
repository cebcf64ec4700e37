"""Where report files live: writing them, finding them and loading them, on any fsspec file system."""

import contextlib
import glob
import itertools
import os
import posixpath
import re
import time
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from trainer_plugins.report.codec import ReportError, check_size, decode, encode, peek_step
from trainer_plugins.report.format import ReportData
from trainer_plugins.report.report import Report

__all__ = [
    "FOLDER",
    "ReportError",
    "ReportFile",
    "decode",
    "encode",
    "join_url",
    "load_reports",
    "newest_report",
    "newest_reports",
    "read_report",
    "resolve",
    "scan",
    "write_file",
    "write_report",
]

FOLDER = "plugins/layers"

Location = str | os.PathLike[str]

# The tail allows for the " (1)" or " copy" that a download adds.
_REPORT_NAME = re.compile(r"step-(\d{1,18})\.(\d{1,18})(?!\d).*\.(json|gz)", re.IGNORECASE)
_NEVER_RUNS = {".git", "__pycache__", "node_modules", "site-packages"}


@dataclass(frozen=True)
class ReportFile:
    """A file that a scan found. `run` is its run's folder, relative to the scanned one.

    `created` is in seconds since the epoch. `step` is -1 if neither the name nor the first bytes give it.
    """

    url: str
    run: str
    step: int
    created: float


def join_url(url: Location, relative: str) -> str:
    """A path below a folder or URL. In a chained URL the first link holds the path."""
    url = os.fspath(url)
    if "://" not in url:
        return os.path.join(url, *relative.split("/"))
    first, separator, rest = url.partition("::")
    return posixpath.join(first, relative) + separator + rest


def write_report(data: ReportData, log_dir: Location, folder: str = FOLDER) -> str:
    """Write a report below a run's folder and return the file's path."""
    url = join_url(log_dir, f"{folder}/step-{data.step}.{time.time_ns() // 1000}.json.gz")
    write_file(url, encode(data))
    return url


def write_file(url: Location, payload: bytes) -> None:
    """Write a file whole or not at all, making its folder if needed."""
    fs, path = resolve(url)
    if _is_local(fs):
        if os.path.exists(path) and not os.path.isfile(path):  # A device or a pipe must not be replaced by a file.
            fs.pipe_file(path, payload)
            return
        path = os.path.realpath(path).replace(os.sep, "/")
    folder = posixpath.dirname(path)
    temporary = posixpath.join(folder, f".{os.urandom(8).hex()}.tmp")
    fs.makedirs(folder, exist_ok=True)
    try:
        fs.pipe_file(temporary, payload)
        if _is_local(fs):
            os.replace(temporary, path)
        elif glob.has_magic(path):  # `mv` would read the name as a pattern.
            fs.cp_file(temporary, path)
            fs.rm_file(temporary)
        else:
            fs.mv(temporary, path)
    except BaseException as error:
        with contextlib.suppress(Exception):
            fs.rm_file(temporary)
        if isinstance(error, OSError) and error.strerror:  # Name the user's file, not our temporary one.
            raise OSError(error.errno, error.strerror, os.fspath(url)) from error
        raise


def scan(path: Location) -> list[ReportFile]:
    """The reports at or below a path, by step and then by time. A path that does not exist has none.

    Names are enough for the files that we wrote; only a renamed one has its first bytes read.
    """
    fs, root = resolve(path)
    if fs.isfile(root):
        return [_describe(fs, root, os.fspath(path), ".")]
    found = []
    for relative in _files_below(fs, root):
        folder, name = posixpath.split(relative)
        if name.startswith(".") or not name.lower().endswith((".json", ".gz")):
            continue
        in_place = _is_report_folder(posixpath.join(root, folder))
        if in_place or not folder or _REPORT_NAME.fullmatch(name):
            run = posixpath.dirname(posixpath.dirname(folder)) if in_place else folder
            file = _describe(fs, posixpath.join(root, relative), join_url(path, relative), run or ".")
            if in_place or file.step >= 0:
                found.append(file)
    return sorted(found, key=lambda file: (file.step, file.created, file.url))


def read_report(url: Location) -> Report:
    """Read one report file, whatever it is called."""
    name = os.fspath(url)
    fs, path = resolve(url)
    try:
        check_size(fs.size(path) or 0, name)
        payload = fs.cat_file(path)
    except FileNotFoundError:
        raise ReportError(f"{name} does not exist.") from None
    except OSError as error:
        raise ReportError(f"{name} cannot be read: {error.strerror or error}.") from None
    return Report(decode(payload, name), name)


def load_reports(path: Location) -> list[Report]:
    """The report in a file, or all those below a folder or fsspec URL, by step.

    A file that cannot be read raises `ReportError` if it was named, and is skipped with a warning if it was found.
    """
    if not _is_folder(path):
        return [read_report(path)]
    errors: list[ReportError] = []
    reports = sorted(_readable(scan(path), errors), key=lambda report: report.step)
    _warn_skipped(errors)
    return reports


def newest_report(path: Location, step: int | None = None, *, skip_damaged: bool = True) -> Report:
    """The readable report that was written last, of all steps or of one."""
    return newest_reports(path, 1, step, skip_damaged=skip_damaged)[0]


def newest_reports(path: Location, count: int, step: int | None = None, *, skip_damaged: bool = True) -> list[Report]:
    """The `count` readable reports that were written last, oldest first. There is at least one."""
    if not os.fspath(path).strip():  # An unset shell variable must not stand for the working directory.
        raise ReportError("The path is empty. Name a report file or a run's folder.")
    if not _is_folder(path):
        report = read_report(path)
        if step is not None and report.step != step:
            raise ReportError(f"{path} is a report of step {report.step}, not of step {step}.")
        return [report]
    files = scan(path)
    if not files:
        raise ReportError(f"{path} holds no reports. A profiled run writes them to {FOLDER}/ in its log folder.")
    wanted = [file for file in files if step is None or file.step == step]
    if not wanted:
        steps = [str(known) for known in sorted({file.step for file in files}) if known >= 0]
        listed = ", ".join(steps if len(steps) <= 12 else [*steps[:6], "...", *steps[-6:]])
        raise ReportError(f"{path} holds no report of step {step}. Its steps are: {listed or 'none'}.")
    wanted.sort(key=lambda file: (file.created, file.step), reverse=True)
    return _read_some(wanted if skip_damaged else wanted[:count], count)[::-1]


def _read_some(files: Iterable[ReportFile], count: int) -> list[Report]:
    """The first `count` readable files. If there are none, the first failure is the answer, not a warning."""
    errors: list[ReportError] = []
    reports = list(itertools.islice(_readable(files, errors), count))
    if not reports:
        raise ReportError(f"{errors[0]} No other report there can be read either.") if errors[1:] else errors[0]
    _warn_skipped(errors)
    return reports


def _readable(files: Iterable[ReportFile], errors: list[ReportError]) -> Iterator[Report]:
    for file in files:
        try:
            yield read_report(file.url)
        except ReportError as error:
            errors.append(error)


def _warn_skipped(errors: Iterable[ReportError]) -> None:
    for error in errors:
        warnings.warn(f"Skipped a file: {error}", stacklevel=3)


def resolve(url: Location) -> tuple[Any, str]:
    """The fsspec file system of a path or URL, and the path on it."""
    import fsspec

    url = os.fspath(url)
    if "://" not in url:  # Then "::" is part of a name, not a chain of file systems.
        return fsspec.filesystem("file"), os.path.abspath(os.path.expanduser(url)).replace(os.sep, "/")
    try:
        fs, path = fsspec.core.url_to_fs(url)
    except (ValueError, ImportError) as error:
        raise ReportError(f"{url} cannot be opened: {error}") from None
    return fs, path


def _is_local(fs: Any) -> bool:
    return "file" in ([fs.protocol] if isinstance(fs.protocol, str) else fs.protocol)


def _is_folder(url: Location) -> bool:
    fs, path = resolve(url)
    return not fs.isfile(path) and bool(fs.isdir(path))


def _is_report_folder(folder: str) -> bool:
    return f"/{folder}".rstrip("/").endswith(f"/{FOLDER}")


def _files_below(fs: Any, root: str) -> Iterator[str]:
    """Paths relative to `root`. What lies deeper in a report folder (each rank's own report, traces) is left out."""
    if not _is_local(fs):
        prefix = root.rstrip("/") + "/" if root else ""
        inner = re.compile(f"(?=/{FOLDER}/([^/]+/.*))")
        for path in fs.find(root):
            relative = path.removeprefix(prefix)
            if all(len(match[1]) > len(relative) for match in inner.finditer(f"/{path}")):
                yield relative
        return
    seen = set()
    for folder, subfolders, names in os.walk(root, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            subfolders.clear()
            continue
        seen.add(real)
        deeper = [] if _is_report_folder(folder.replace(os.sep, "/")) else sorted(set(subfolders) - _NEVER_RUNS)
        # Links go last, so that a run with a `latest` link keeps its own name.
        subfolders[:] = sorted(deeper, key=lambda name: os.path.islink(os.path.join(folder, name)))
        relative = folder[len(root) :].replace(os.sep, "/").lstrip("/")
        yield from (posixpath.join(relative, name) for name in names)


def _describe(fs: Any, path: str, url: str, run: str) -> ReportFile:
    if match := _REPORT_NAME.fullmatch(posixpath.basename(path)):
        return ReportFile(url, run, int(match[1]), int(match[2]) / 1e6)
    step, created = None, 0.0
    with contextlib.suppress(OSError, NotImplementedError):
        step = peek_step(fs.cat_file(path, 0, 4096))
        created = fs.modified(path).timestamp()
    return ReportFile(url, run, -1 if step is None else step, created)
