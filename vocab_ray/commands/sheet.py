"""`sheet`: write a blinded workbook in which people rate summaries."""

import secrets
from typing import Unpack

from vocab_ray.commands.keywords import SheetKeywords
from vocab_ray.commands.options import SheetOptions
from vocab_ray.data.pairs import Pair
from vocab_ray.evaluation.predictions import exclude_unanswered, read_systems, sample_systems
from vocab_ray.results import RATING_KEY_VERSION, SheetResult
from vocab_ray.settings import StrPath, parse_options
from vocab_ray.storage.files import SourceNames, validate_output_file, write_file_atomically, write_json
from vocab_ray.summarization.rating_sheet import write_sheet


def sheet(predictions: SourceNames, out: StrPath, **options: Unpack[SheetKeywords]) -> SheetResult:
    """Write a blinded workbook for raters and, beside it, the key that maps its items to systems.

    Args:
        predictions: One table of summaries for each system.
        out: A new `.xlsx` file.
        **options: See `vocab-ray sheet --help`, or docs/options.md.

    Returns:
        The paths of the workbook and the key, and the item count.

    Raises:
        VocabRayError: An option or input is invalid.
    """
    settings = parse_options(SheetOptions, options)
    output_path = validate_output_file(out, [".xlsx"])
    key_path = validate_output_file(output_path.with_suffix(".key.json"), [".json"])
    systems, _ = exclude_unanswered(read_systems(predictions, settings.pairs, ["source"]))
    systems = sample_systems(systems, settings.sample)
    codes = {name: [f"s{secrets.token_hex(5)}" for _ in rows] for name, rows in systems.items()}
    items: dict[str, Pair] = {}
    for document_codes, rows in zip(
        zip(*codes.values(), strict=True), zip(*systems.values(), strict=True), strict=True
    ):
        # Sorting by the random codes shuffles the systems in an order that --seed does not reveal.
        items |= dict(sorted(zip(document_codes, rows, strict=True)))
    with write_file_atomically(output_path) as partial_path:
        partial_path.touch(0o600)  # it holds whole documents
        write_sheet(items, partial_path)
        write_json(key_path, {"format_version": RATING_KEY_VERSION, "systems": codes})
        key_path.chmod(0o600)
    return {"out": str(output_path), "key": str(key_path), "items": len(items)}
