"""Inferring which documents belong to one patient or case, from column names and directory names."""

import os
import re
import string
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePosixPath

from vocab_ray.data.sources import SourceFile

_SUBJECTS = ("patient", "pat", "pt", "subject", "person", "member", "client", "participant", "case", "matter", "docket")
_VISITS = ("hadm", "encounter", "admission", "visit")
_ID_SUFFIXES = ("id", "number", "num", "no")
# In order of preference: a patient's visits belong together.
GROUP_COLUMNS = (
    "mrn", "medical_record_number", "nhs_number",
    *(f"{noun}_{suffix}" for noun in _SUBJECTS for suffix in _ID_SUFFIXES), "patient", "patient_name",
    *(f"{noun}_{suffix}" for noun in _VISITS for suffix in _ID_SUFFIXES), "group_id", "group",
)  # fmt: skip
# One each for training, validation and test.
MIN_GROUP_COUNT = 3
# Fewer values under an ambiguous name are more likely categories, such as trial arms or specialties.
MIN_AMBIGUOUS_GROUP_COUNT = 20
_MISSING_VALUES = frozenset(("", "-", "?", "na", "n/a", "nan", "none", "null", "\\n", "unknown", "redacted"))

_ID_DIRECTORY = re.compile(rf"(p|sub|mrn|{'|'.join(_SUBJECTS)})[\W_]*(id)?[\W_]*\d.*|\d{{5,}}")
_ID_PARTITION = re.compile(f"/({'|'.join(name.replace('_', '_?') for name in GROUP_COLUMNS)})=", re.IGNORECASE)
_DATE_DIRECTORY = re.compile(
    r"((year|month|day|date|dt)=)?(19|20)\d\d([-_.]?(0[1-9]|1[0-2]|q[1-4])([-_.]?[0-3]\d)?)?|(month|day)=\d+"
)
_PARTITION_DIRECTORY = re.compile(r"(part|partition|shard|batch|chunk|fold|split|vol|volume)[\W_]*\d+")
_MONTH_OR_DAY_DIRECTORY = re.compile(r"[0-3]?\d")


def normalize_group(value: object) -> str:
    """Return one string for an id, however a spreadsheet typed it, or '' for no id."""
    if value is None or value != value:
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip().casefold()


def normalize_inferred_group(value: object) -> str:
    """Like `normalize_group`, but a placeholder such as 'unknown' is no id."""
    group = normalize_group(value)
    return "" if group in _MISSING_VALUES else group


def infer_directory_groups(files: Sequence[SourceFile]) -> dict[str, str]:
    """Map file paths to their directory's name at the first level that looks like one directory per patient.

    The name alone is the group, so `2023/P1` and `2024/P1` are one patient.
    """
    # The directories of Parquet and Arrow data sets are storage partitions. Partitioning by an id removes its column.
    paths = [file.path for file in files if file.format not in ("parquet", "arrow") or _ID_PARTITION.search(file.path)]
    directories = [PurePosixPath(path.casefold().replace(".zip/", "/")).parts[:-1] for path in paths]
    root = os.path.commonprefix(directories)  # noqa: RUF071 (it compares tuples part by part)
    is_below_date = any(map(_DATE_DIRECTORY.fullmatch, root[-2:]))
    for depth in range(len(root), max(map(len, directories), default=0)):
        names = {path: parts[depth] for path, parts in zip(paths, directories, strict=True) if depth < len(parts)}
        file_counts = Counter(names.values())
        is_below_date = _is_mostly_matched(_DATE_DIRECTORY, file_counts) or (
            is_below_date and all(map(_MONTH_OR_DAY_DIRECTORY.fullmatch, file_counts))
        )
        # As in p10/p10000032, where the upper level only spreads the patients over directories.
        is_prefix_level = all(
            depth + 1 < len(parts)
            and parts[depth + 1].rstrip(string.digits) == parts[depth].rstrip(string.digits)
            and parts[depth + 1].startswith(parts[depth])
            for parts in directories
        )
        if is_below_date or is_prefix_level or _is_mostly_matched(_PARTITION_DIRECTORY, file_counts):
            continue
        if len(file_counts) >= MIN_GROUP_COUNT and _is_mostly_matched(_ID_DIRECTORY, file_counts):
            return names
        if len(file_counts) >= MIN_AMBIGUOUS_GROUP_COUNT and max(file_counts.values()) <= len(names) / 2:
            return names
    return {}


def _is_mostly_matched(pattern: re.Pattern[str], names: Counter[str]) -> bool:
    return sum(bool(pattern.fullmatch(name)) for name in names) >= 0.8 * len(names)
