from types import SimpleNamespace

import numpy as np
import orjson

from vocab_ray.pipeline.stages.pairs import PairDatasetStage
from vocab_ray.train.examples import Examples
from vocab_ray.train.packing import Batch, build_example_rows
from vocab_ray.train.sampling import batch_by_length


def test_flat_examples_give_the_batches_and_key_of_padded_rows():
    rng = np.random.default_rng(0)
    lists = [tuple(rng.integers(1, 999, length).tolist() for length in pair) for pair in rng.integers(1, 40, (50, 2))]
    examples = Examples.from_ids(lists)
    padded, spans = (
        batch_by_length(rows, 3, 4, np.random.default_rng(1)) for rows in (build_example_rows(lists), examples.spans)
    )
    for start in range(0, len(padded), 4):
        actual, expected = (
            Batch.from_examples(rows[start : start + 4]) for rows in (Examples(examples.ids, spans), padded)
        )
        assert (actual.ids.tolist(), actual.targets.tolist()) == (expected.ids.tolist(), expected.targets.tolist())
    stage = PairDatasetStage(
        base=SimpleNamespace(files=None, precision=None),
        edit=None,
        examples=examples,
        mean_length=1,
        epochs=1,
        global_batch_size=1,
        seed=0,
    )
    assert f'"examples":{orjson.dumps(lists).decode()},' in stage.serialize_inputs()
