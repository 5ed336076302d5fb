"""Rows from a file of any format. Each reader yields a row's place in the file and the row."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from shardtune.data.reading.documents import read_document, read_lines, unless_rows
from shardtune.data.reading.json_rows import read_json
from shardtune.data.reading.limits import (
    MAX_ROW_CHARACTERS,
    TOO_DEEP,
    HeaderScore,
    LocatedRows,
    ReadOptions,
    StoredClass,
    bounded_lines,
    too_deep,
)
from shardtune.data.reading.tables import DELIMITERS, read_table
from shardtune.data.reading.workbook import read_workbook
from shardtune.errors import UserError

__all__ = ["MAX_ROW_CHARACTERS", "TOO_DEEP", "arrow_rows", "file_kind", "read_file", "too_deep"]

_DECOMPRESSORS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_ZSTANDARD = (".zst", ".zstd")
_KINDS = {".json": "json", ".jsonl": "json", ".ndjson": "json", ".csv": "csv", ".tsv": "tsv"}
_KINDS |= {".xlsx": "workbook", ".xlsm": "workbook", ".parquet": "parquet", ".arrow": "arrow", ".feather": "arrow"}
_KINDS |= {".txt": "text", ".text": "text", ".md": "markdown", ".markdown": "markdown"}
ENDINGS = f"{', '.join(_KINDS)}, each also with .gz, .bz2, .xz or .zst"
BINARY_KINDS, DOCUMENT_KINDS = ("workbook", "parquet", "arrow"), ("text", "markdown")
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_UNDECODED = re.compile("[\udc80-\udcff]")


def file_kind(path: Path) -> str | None:
    """Return the format that a file's ending stands for, under any compression, or None."""
    name = Path(path.name.lower())
    return _KINDS.get((name.with_suffix("") if name.suffix in (*_DECOMPRESSORS, *_ZSTANDARD) else name).suffix)


def read_file(path: Path, header_score: HeaderScore, reading: ReadOptions | None = None) -> LocatedRows:
    """Yield the rows of a file, each after its place. `header_score` recognizes a table's header."""
    kind, reading = file_kind(path), reading or ReadOptions()
    if kind is None:
        raise UserError(f"{path}: cannot tell the format from the name. Unpack or convert it to one of {ENDINGS}.")
    with _opened(path) as binary:
        if kind == "workbook":
            yield from read_workbook(binary, path, header_score, reading)
        elif kind in BINARY_KINDS:
            yield from _read_parquet(binary) if kind == "parquet" else _read_arrow(binary)
        else:
            text = _Text(binary, path, reading.encoding)
            yield from text.checked(_read_text(text, path, kind, header_score, reading))


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """Yield the file's bytes, decompressed. A failure to read them names the file."""
    failures: tuple[type[Exception], ...] = (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError)
    open_file = _DECOMPRESSORS.get(path.suffix.lower(), open)
    if path.suffix.lower() in _ZSTANDARD:
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd
        open_file, failures = zstd.open, (*failures, zstd.ZstdError)
    try:
        with open_file(path, "rb") as binary:
            yield binary
    except failures as error:
        raise UserError(f"{path}: cannot be read: {error}") from error


def _read_text(text: IO[str], path: Path, kind: str, header_score: HeaderScore, reading: ReadOptions) -> LocatedRows:
    lines = bounded_lines(text, path)
    if kind == "json":
        yield from read_json(text, path, header_score)
    elif kind in ("csv", "tsv"):
        yield from read_table(lines, path, "\t,;|" if kind == "tsv" else DELIMITERS, header_score)
    elif reading.text_unit == "line":
        yield from read_lines(lines)
    else:
        yield from read_document(unless_rows(lines, path, header_score) if kind == "text" else lines)


class _Text(io.TextIOWrapper):
    """A file's text.

    Bytes that are not text survive as surrogates, so that the error can name their row and field.
    """

    def __init__(self, binary: Any, path: Path, encoding: str | None) -> None:
        start = binary.peek(4)[:4]
        if not encoding or start.startswith(_BYTE_ORDER_MARKS):
            encoding = json.detect_encoding(start)
        try:
            super().__init__(binary, encoding, errors="surrogateescape")
        except LookupError:
            raise UserError(f"encoding: {encoding!r} is not known. Use a name such as cp1252 or gbk.") from None
        self._path, self._is_damaged = path, False

    def read(self, size: int | None = -1) -> str:
        return self._noting_damage(super().read(size))

    def readline(self, size: int = -1) -> str:  # type: ignore[override]
        return self._noting_damage(super().readline(size))

    def _noting_damage(self, text: str) -> str:
        self._is_damaged = self._is_damaged or (not text.isascii() and bool(_UNDECODED.search(text)))
        return text

    def checked(self, rows: LocatedRows) -> LocatedRows:
        """Yield the rows, up to the first that was not decoded.

        Any other failure near such bytes is put down to them.
        """
        try:
            for place, row in rows:
                if self._is_damaged and (found := _undecoded(row)):
                    break
                yield place, row
            else:
                return
        except (UserError, UnicodeError) as error:
            if self._is_damaged or isinstance(error, UnicodeError):
                raise self._refusal(str(self._path)) from None
            raise
        raise self._refusal(f"{self._path} {place}: {found}")

    def _refusal(self, what: str) -> UserError:
        return UserError(
            f"{what} is not {self.encoding.upper().removesuffix('-SIG')} text. Name the file's encoding, "
            "as in --encoding cp1252 (Excel's CSV in Western Europe and the Americas) or --encoding gbk (in China)."
        )


def _undecoded(row: Any) -> str | None:
    """Return where the row has bytes that are not text, in words."""
    for field in row.items() if isinstance(row, dict) else ():
        text = json.dumps(field, ensure_ascii=False)
        if match := _UNDECODED.search(text):
            return f"field {field[0]!r}, near {text[max(0, match.start() - 20) : match.end() + 20]!r},"
    return None


def without_nulls(value: Any) -> Any:
    """Return the value without the nulls inside its objects.

    Arrow gives each nested object the keys of all the others in its column, as nulls.
    """
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and not isinstance(value[0], int):
        return [without_nulls(item) for item in value]
    return value


def arrow_rows(rows: Iterator[dict[str, Any]], features: Any) -> LocatedRows:
    """Yield the rows of an Arrow table, without nested nulls and with the names of stored classes.

    `features` are those of the datasets library, in which a ClassLabel has the names of its classes.
    """
    classes = {key: feature.names for key, feature in features.items() if hasattr(feature, "int2str")}
    for number, row in enumerate(rows, 1):
        row = {key: without_nulls(value) for key, value in row.items()}
        for key, names in classes.items():
            if isinstance(index := row.get(key), int):
                row[key] = StoredClass(index)
                row[key].name = names[index] if 0 <= index < len(names) else None
        yield f"row {number}", row


def _read_parquet(binary: IO[bytes]) -> LocatedRows:
    from pyarrow import parquet

    file = parquet.ParquetFile(binary, pre_buffer=False)
    return _batch_rows(file.iter_batches(batch_size=1024), file.schema_arrow)


def _read_arrow(binary: Any) -> LocatedRows:
    """Yield the rows of either of Arrow's formats: that for files, or that for streams, which `datasets` writes."""
    from pyarrow import ipc

    if binary.peek(6).startswith(b"ARROW1"):
        file = ipc.open_file(binary)
        return _batch_rows(map(file.get_batch, range(file.num_record_batches)), file.schema)
    stream = ipc.open_stream(binary)
    return _batch_rows(stream, stream.schema)


def _batch_rows(batches: Iterable[Any], schema: Any) -> LocatedRows:
    rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
    has_json = "arrow.json" in str(schema)
    if not has_json and b"ClassLabel" not in (schema.metadata or {}).get(b"huggingface", b""):
        return arrow_rows(rows, {})
    from datasets import Features

    features = Features.from_arrow_schema(schema)
    # The datasets library stores values of mixed types as JSON text, at any depth.
    return arrow_rows(map(features.decode_example, rows) if has_json else rows, features)
