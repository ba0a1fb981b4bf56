from itertools import chain

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import vocab_ray
from tests.support.text_samples import GLUE
from tests.support.tiny_models import FAMILIES
from vocab_ray.data import corpus as corpus_module
from vocab_ray.storage.model_files import find_model
from vocab_ray.vocabulary.spans import SpanSplitter
from vocab_ray.vocabulary.tokenizer import ModelTokenizer

TEXTS = (
    st.lists(
        st.text(max_size=5) | st.sampled_from([*GLUE, "the", "value", "患者", "は", "。", "、", "」"]), max_size=15
    )
    .map("".join)
    .map(str.strip)
)


@pytest.fixture(scope="module", params=FAMILIES)
def tokenizer_and_splitter(request, models):
    tokenizer = ModelTokenizer.from_file(find_model(models[request.param], with_weights=False))
    return tokenizer, SpanSplitter.from_tokenizer(tokenizer)


@given(texts=st.lists(TEXTS.filter(lambda text: text and "▁" not in text), min_size=1, max_size=4))
def test_splitter_preserves_the_tokenization(tokenizer_and_splitter, texts):
    tokenizer, splitter = tokenizer_and_splitter
    spans, lengths = splitter.split_texts(pa.array(texts))
    assert lengths.sum() == len(spans)
    assert tokenizer.encode_fragments(spans.to_pylist())[0].tolist() == list(chain(*tokenizer.encode(texts)))


@pytest.mark.parametrize("method", ["words", "phrases", "paper"])
def test_vocab_is_independent_of_order_sharding_and_executor(
    models, documents, corpus, write_corpus, tmp_path, monkeypatch, shared_ray, method
):
    def build_files(name, source, **options):
        vocab_ray.vocab(models["llama"], source, tmp_path / name, method=method, budget=200, weights=False, **options)
        return [(tmp_path / name / file).read_bytes() for file in ("tokenizer.json", "vocabulary_edit.json")]

    expected = build_files("whole", corpus)
    monkeypatch.setattr(corpus_module, "SHARD_BYTES", 100_000)
    assert build_files("reversed", write_corpus(documents[::-1])) == expected
    assert build_files("ray", corpus, address="local") == expected


def test_splitter_splits_unspaced_text_into_clauses(tokenizer_and_splitter):
    assert tokenizer_and_splitter[1].split_texts(pa.array(["発熱、咳を訴えた。入院した"]))[1].tolist() == [3]
