"""The bytes of a report file: gzipped strict JSON, checked on the way in."""

import gzip
import json
import math
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from trainer_plugins.report import limits
from trainer_plugins.report.format import FORMAT_NAME, FORMAT_VERSION, PHASES, OpRow, ReportData, TimingRow

MAX_BYTES = 256 * 10**6
"""The most that a report may hold, before and after decompression."""
MAX_CONVERTED_BYTES = 64 * 10**6
"""The most that is decompressed or turned into UTF-8, since both forms are in memory at once."""

_GZIP_MAGIC = b"\x1f\x8b"
_COMPRESSION_LEVEL = 3  # Training waits for this. Level 6 takes twice as long, for a file that is an eighth smaller.
_CHUNK = 16 * 10**6
_FLOAT_KEY = "$float"
# A MessagePack double whose exponent is all ones. Searching for it is far cheaper than visiting every value.
_PACKED_NON_FINITE = re.compile(rb"\xcb[\x7f\xff][\xf0-\xff]")

_Text = bytes | bytearray


class ReportError(ValueError):
    """A report cannot be found or read. The message names the file."""


class _Header(msgspec.Struct):
    format: str | None = None
    version: int | float | str | bool | None = None


def encode(data: ReportData) -> bytes:
    """A report as the bytes of its file."""
    sections = {name: _tag_section(value) for name, value in msgspec.structs.asdict(data).items()}
    return gzip.compress(msgspec.json.encode(sections), _COMPRESSION_LEVEL, mtime=0)


def decode(payload: bytes, name: str) -> ReportData:
    """Read the bytes of a report file, gzipped or not. `name` is what errors call it."""
    allowance = limits.Allowance(len(payload))
    text = _decompress(payload, name, allowance)
    if not text or text.isspace():
        raise ReportError(f"{name} is empty.")
    if (encoding := json.detect_encoding(text)) != "utf-8":  # msgspec and the limits read nothing else.
        _check_converted(text, name, "not plain UTF-8")
        text = text.decode(encoding, "replace").encode()
    try:
        _check_header(text, name)
        _check_limits(limits.of_text(text, allowance), name)
        _check_limits(limits.of_outline(msgspec.json.decode(text, type=limits.Outline)), name)
        _check_limits(limits.of_numbers(text), name)
        if _FLOAT_KEY.encode() in text:
            data = msgspec.convert(json.loads(text, object_hook=_untag), ReportData, str_keys=True)
        else:
            data = msgspec.json.decode(text, type=ReportData)
    except ReportError:
        raise
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        if FORMAT_NAME.encode() not in text:
            raise _foreign(text, name) from None
        raise ReportError(f"{name} is cut off or damaged: {error}.") from None
    if (flaw := next(_flaws(data), None)) is not None:
        raise ReportError(f"{name} is damaged: {flaw}.")
    _check_limits(limits.of_data(data, allowance), name)
    return data


def peek_step(start: bytes) -> int | None:
    """The step of the report whose file starts with these bytes, or None if they start something else."""
    try:
        if start.startswith(_GZIP_MAGIC):
            start = zlib.decompressobj(wbits=31).decompress(start, 4096)
    except zlib.error:
        return None
    text = start.decode(json.detect_encoding(start), "replace")
    step = re.search(r'"step"\s*:\s*([0-9]{1,18})', text)
    return int(step[1]) if step and FORMAT_NAME in text else None


def check_size(size: int, name: str) -> None:
    if size > MAX_BYTES:
        raise ReportError(f"{name} is too large for a report: the limit is {MAX_BYTES // 10**6} MB, uncompressed.")


def spell_non_finite(value: Any, spell: Callable[[float], Any]) -> Any:
    """Replace the floats that JSON lacks, such as the `-inf` of an attention mask."""
    if isinstance(value, float):
        return value if math.isfinite(value) else spell(value)
    if isinstance(value, dict):
        return {key: spell_non_finite(item, spell) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [spell_non_finite(item, spell) for item in value]
    return value


def _tag_section(section: Any) -> Any:
    try:
        if not _PACKED_NON_FINITE.search(msgspec.msgpack.encode(section)):
            return section
    except OverflowError:  # MessagePack has no integers past 64 bits.
        pass
    return spell_non_finite(msgspec.to_builtins(section), lambda number: {_FLOAT_KEY: repr(number)})


def _untag(value: dict[str, Any]) -> Any:
    return float(value[_FLOAT_KEY]) if value.get(_FLOAT_KEY) in ("inf", "-inf", "nan") else value


def _check_limits(excesses: Iterator[str], name: str) -> None:
    if (excess := next(excesses, None)) is not None:
        raise ReportError(f"{name} is too large for a report: {excess}.")


def _check_converted(payload: _Text, name: str, form: str) -> None:
    if len(payload) > MAX_CONVERTED_BYTES:
        limit = f"{MAX_CONVERTED_BYTES // 10**6} MB"
        raise ReportError(f"{name} is too large for a report: the limit is {limit} for a file that is {form}.")


def _decompress(payload: _Text, name: str, allowance: limits.Allowance) -> _Text:
    check_size(len(payload), name)
    if not payload.startswith(_GZIP_MAGIC):
        return payload
    _check_converted(payload, name, "gzipped")
    # The gzip module would take minutes over millions of empty members, or of padding bytes.
    stream, text = zlib.decompressobj(wbits=31), bytearray()
    while not stream.eof:
        try:
            chunk = stream.decompress(payload, _CHUNK)
        except zlib.error as error:
            raise ReportError(f"{name} is damaged: {error}.") from None
        if not chunk and not stream.eof:
            raise ReportError(f"{name} is cut off: its compressed data ends early. Copy it again.")
        text += chunk
        payload = stream.unconsumed_tail
        check_size(len(text), name)
        if len(text) > allowance.text_bytes:
            excess = allowance.exceeded(f"it unpacks to more than {allowance.text_bytes // 10**6} MB")
            raise ReportError(f"{name} is too large for a report: {excess}.")
    return text


def _check_header(text: _Text, name: str) -> None:
    header = msgspec.json.decode(text, type=_Header)
    if header.format != FORMAT_NAME:
        raise _foreign(text, name)
    if type(header.version) is not int or header.version < 1:
        raise ReportError(f"{name} is damaged: it has no valid format version.")
    if header.version > FORMAT_VERSION:
        raise ReportError(
            f"{name} has format version {header.version}, newer than version {FORMAT_VERSION} that this "
            "trainer-plugins reads. Upgrade trainer-plugins."
        )


def _foreign(text: _Text, name: str) -> ReportError:
    advice = " It looks like a profiler trace: convert it with `trainer-plugins import`."
    return ReportError(f"{name} is not a trainer-plugins report.{advice if b'traceEvents' in text else ''}")


def _flaws(data: ReportData) -> Iterator[str]:
    """References that lead nowhere. The tables trust these, so they are checked once, here."""
    names: set[str] = set()
    for layer in data.layers:
        if layer.name in names:
            yield f"layer {layer.name!r} is listed twice"
        if layer.parent is not None and layer.parent not in names:
            yield f"the parent {layer.parent!r} of layer {layer.name!r} is missing"
        names.add(layer.name)

    calls: list[OpRow | TimingRow] = [*data.ops, *data.timings]
    owners = {(cell.layer, cell.phase) for cell in data.cells}
    if len(owners) < len(data.cells):
        yield "a layer has two rows for one phase"
    owners.update((row.layer, row.phase) for row in calls)
    for name in {name for name, _ in owners}.union(row.layer for row in data.memory.rows) - names:
        yield f"a row belongs to the unlisted layer {name!r}"
    for phase in {phase for _, phase in owners}.difference(PHASES):
        yield f"a row has the unknown phase {phase!r}"

    for what, indexes, table in (
        ("signature", {row.signature for row in calls}, data.signatures),
        ("source line", {row.source for row in data.ops} - {-1}, data.sources),
        ("kernel name", {index for row in data.timings for index in row.kernel_names}, data.kernel_names),
    ):
        yield from (
            f"a row refers to {what} {index} of {len(table)}" for index in indexes if not 0 <= index < len(table)
        )

    if data.world_size < 1:
        yield f"it has {data.world_size} ranks"
    for summary in data.ranks.summaries if data.ranks else ():
        if not 0 <= summary.rank < data.world_size:
            yield f"it describes rank {summary.rank} of {data.world_size}"
    if data.timed_steps < 0:
        yield f"it has {data.timed_steps} timed steps"
