"""Checks that an export has its base's tensors and files. They read no tensor's values."""

from collections.abc import Iterator, Mapping

from vocab_ray.model.export import is_token_table
from vocab_ray.model.shards import StoredTensor, read_tensor_headers
from vocab_ray.storage.base_files import list_companion_files
from vocab_ray.storage.base_record import BaseRecord
from vocab_ray.storage.model_files import ModelFiles
from vocab_ray.vocabulary.checks import InvariantCheck


def run_file_checks(export: ModelFiles, base: ModelFiles) -> Iterator[InvariantCheck]:
    is_claimed = BaseRecord.load(export.directory) is not None  # other tools and earlier releases promise less
    names = list_companion_files(base)
    changed_count = sum(
        not (path := export.directory / name).exists() or path.read_bytes() != (base.directory / name).read_bytes()
        for name in names
    )
    claim = "The base's settings, template and licence files are unchanged"
    yield InvariantCheck(2, claim, changed_count, len(names), is_claimed)
    tensors = read_tensor_headers(export)
    old_size, new_size = (files.get_config_value("vocab_size") for files in (base, export))
    if base.has_weights:
        base_tensors = read_tensor_headers(base)
        unprefixed = {key.partition(".")[2]: tensor for key, tensor in tensors.items()} | tensors
        lost_count = sum(not _is_kept(tensor, unprefixed.get(key)) for key, tensor in base_tensors.items())
        yield InvariantCheck(2, "Every tensor of the base is kept", lost_count, len(base_tensors), is_claimed)
    if old_size and new_size != old_size:
        stale_count = _count_stale_sizes(export, tensors, old_size)
        yield InvariantCheck(1, "Every stored vocabulary size is updated", stale_count, len(tensors) + 1, is_claimed)


def _is_kept(old: StoredTensor, new: StoredTensor | None) -> bool:
    if new is None or (new.dtype, len(new.shape)) != (old.dtype, len(old.shape)):
        return False
    return all(new_size >= old_size for new_size, old_size in zip(new.shape, old.shape, strict=True))


def _count_stale_sizes(export: ModelFiles, tensors: Mapping[str, StoredTensor], old_size: int) -> int:
    """Loading the model checks the other tensors against config.json."""
    stale_count = sum(is_token_table(key, tensor, old_size) for key, tensor in tensors.items())
    return stale_count + (export.config.get("vocab_size") == old_size)
