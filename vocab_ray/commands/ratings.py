"""`ratings`: read the filled workbooks that `sheet` wrote."""

from collections import defaultdict
from itertools import chain
from pathlib import Path
from typing import Unpack, cast

from vocab_ray.commands.keywords import RatingsKeywords
from vocab_ray.data.settings import EncodingSettings
from vocab_ray.data.sources import find_tables
from vocab_ray.errors import VocabRayError
from vocab_ray.evaluation.predictions import build_score_result, compute_mean
from vocab_ray.results import RATING_KEY_VERSION, RatingsResult
from vocab_ray.settings import StrPath, parse_options
from vocab_ray.storage.files import SourceNames, read_versioned_json
from vocab_ray.summarization.judging import RUBRICS, build_rating_metrics
from vocab_ray.summarization.rating_sheet import read_sheet


def ratings(sheets: SourceNames, key: StrPath, **options: Unpack[RatingsKeywords]) -> RatingsResult:
    """Aggregate the ratings in filled workbooks.

    Args:
        sheets: One workbook for each rater.
        key: The `.key.json` file that `sheet` wrote.
        **options: See `vocab-ray ratings --help`, or docs/options.md.

    Returns:
        The mean ratings. Several systems are under `systems`, each after the first compared with it.

    Raises:
        VocabRayError: A rating is not from 1 to 5, or an item is duplicated or not in `key`.
    """
    settings = parse_options(EncodingSettings, options)
    items_by_system = read_versioned_json(Path(key).expanduser(), RATING_KEY_VERSION).get("systems")
    if not isinstance(items_by_system, dict) or not all(isinstance(items, list) for items in items_by_system.values()):
        raise VocabRayError(f"{key} is not a key that `sheet` wrote.")
    known_items = {item for items in items_by_system.values() for item in items}
    ratings_by_item: dict[str, list[dict[str, int | None]]] = defaultdict(list)
    for file in find_tables(sheets, "sheet"):
        seen_items = set()
        for row_number, item, scores in read_sheet(file, settings.encoding):
            if item not in known_items or item in seen_items:
                problem = "is duplicated" if item in seen_items else f"is not in {key}"
                raise VocabRayError(f"{file.name}, row {row_number}: its item {problem}.")
            seen_items.add(item)
            ratings_by_item[item].append(scores)
    means, counts = {}, {}
    for name, items in items_by_system.items():
        item_means, all_ratings = {}, {}
        for criterion in RUBRICS:
            # An item that no workbook has counts as one missing rating.
            by_item = [[scores[criterion] for scores in ratings_by_item[item]] or [None] for item in items]
            item_means[criterion] = list(map(compute_mean, by_item))
            all_ratings[criterion] = list(chain.from_iterable(by_item))
        means[name], counts[name] = item_means, build_rating_metrics(all_ratings)
    return cast(RatingsResult, build_score_result(means, counts))
