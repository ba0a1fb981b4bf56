"""Near-duplicate clusters, and their use in the hold-out, sampling, splits and demonstrations."""

import textwrap
from collections import Counter
from random import Random

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from vocab_ray.data import corpus as corpus_module
from vocab_ray.data.corpus import read_shard, write_corpus
from vocab_ray.data.deduplication import NearDuplicateIndex, label_components
from vocab_ray.data.overlap import OverlapDetector
from vocab_ray.summarization.demonstrations import DemonstrationIndex
from vocab_ray.summarization.settings import SplitSettings
from vocab_ray.summarization.splits import select_test_indices, select_validation_indices


@pytest.fixture(scope="module")
def make_text(documents):
    """Return a function that draws unrelated texts of `word_count` real words."""
    words = " ".join(documents).split()
    return lambda rng, word_count: " ".join(rng.choices(words, k=word_count))


def cluster_texts(texts):
    return NearDuplicateIndex.from_texts(texts).clusters.tolist()


def assert_same_partition(actual, expected):
    assert len(set(actual)) == len(set(zip(actual, expected, strict=True))) == len(set(expected))


def make_daily_copies(texts, day_count):
    return [f"Hospital day {day}.\n{text}" for text in texts for day in range(day_count)]


def read_groups(corpus):
    rows = pa.Table.from_batches(map(read_shard, corpus.shard_paths)).to_pylist()
    return {row["text"]: row["group"] for row in rows}


@given(edges=st.lists(st.tuples(st.integers(0, 29), st.integers(0, 29)), min_size=1, max_size=40))
def test_label_components_matches_scipy(edges):
    left, right = np.array(edges).T
    expected = connected_components(coo_array((np.ones(len(left)), (left, right)), (30, 30)), directed=False)[1]
    assert_same_partition(label_components(30, left, right).tolist(), expected.tolist())


@pytest.mark.parametrize(("source_count", "copy_count"), [(40, 8), (10, 21), (3, 400)])
@pytest.mark.parametrize("word_count", [45, 250])
def test_clusters_group_the_copies_of_each_source(make_text, source_count, copy_count, word_count):
    rng = Random(0)
    texts = make_daily_copies([make_text(rng, word_count) for _ in range(source_count)], copy_count)
    assert_same_partition(cluster_texts(texts), [index // copy_count for index in range(len(texts))])


def test_clusters_ignore_case_and_spacing_in_any_script():
    rng = Random(0)
    russian = " ".join("".join(rng.choices("абвгдежзиклмнопрст", k=6)) for _ in range(80))
    chinese = "".join(chr(rng.randrange(0x4E00, 0x5000)) for _ in range(300))
    texts = [russian, textwrap.fill(russian.upper(), 30) + " Подпись.", chinese, f"第二天{chinese[20:]}", "a" * 200, ""]
    assert_same_partition(cluster_texts(texts), [0, 0, 1, 1, 2, 3])


@pytest.mark.parametrize("change", ["extend", "replace", "edit words"])
@pytest.mark.parametrize("template_words", [0, 200])
def test_clusters_follow_a_copy_forward_chain(make_text, change, template_words):
    rng, texts = Random(1), []
    template = make_text(rng, template_words)
    for _ in range(12):
        words = make_text(rng, 200).split()
        for _ in range(30):
            texts.append(" ".join([template, *words]))
            if change == "edit words":
                words = [make_text(rng, 1) if rng.random() < 0.08 else word for word in words]
            else:
                words = words[50 if change == "replace" else 0 :] + make_text(rng, 50).split()
    assert_same_partition(cluster_texts(texts), [index // 30 for index in range(len(texts))])


@pytest.mark.parametrize(("text_count", "template_count"), [(30, 1), (1000, 1), (1000, 4)])
@pytest.mark.parametrize("template_share", [0.5, 0.7, 0.85])
def test_clusters_separate_distinct_texts_on_one_template(make_text, text_count, template_count, template_share):
    rng, template_words = Random(2), int(400 * template_share)
    templates = [make_text(rng, template_words) for _ in range(template_count)]
    texts = [f"{rng.choice(templates)} {make_text(rng, 400 - template_words)}" for _ in range(text_count)]
    assert len(set(cluster_texts(texts))) >= 0.99 * text_count


@settings(max_examples=10)
@given(seed=st.integers(0, 1000))
def test_clusters_do_not_depend_on_order(make_text, seed):
    rng = Random(seed)
    blocks = [make_text(rng, 25) for _ in range(60)]
    texts = [" ".join(rng.sample(blocks, rng.randint(1, 3))) for _ in range(80)]
    order = rng.sample(range(80), 80)
    expected = cluster_texts(texts)
    assert 1 < len(set(expected)) < 80
    assert_same_partition(cluster_texts([texts[index] for index in order]), [expected[index] for index in order])


def test_corpus_groups_each_cluster_in_any_order_and_sharding(make_text, tmp_path, monkeypatch):
    rng = Random(3)
    texts = make_daily_copies([make_text(rng, 100) for _ in range(100)], 8)
    corpus = write_corpus([(text, None) for text in texts], tmp_path / "whole")
    groups = read_groups(corpus)
    assert_same_partition([groups[text] for text in texts], [index // 8 for index in range(800)])
    assert corpus.duplicate_percent == 87.5
    sample = next(corpus.sample_training_documents(corpus.size // 10))["group"].to_pylist()
    assert len(set(sample)) == len(sample) > 60
    held_out_groups = [groups[text] for text in corpus.read_held_out()]
    assert len(set(held_out_groups)) == len(held_out_groups) >= 4

    monkeypatch.setattr(corpus_module, "SHARD_BYTES", 50_000)
    reordered = write_corpus(
        [(text, None) for text in texts[::-1]], tmp_path / "reordered",
        map_shards=lambda function, shards: map(function, [*shards][::-1]),
    )  # fmt: skip
    assert read_groups(reordered) == groups
    assert (reordered.digest, reordered.read_held_out("test")) == (corpus.digest, corpus.read_held_out("test"))


def test_groups_merge_on_a_shared_note_but_not_on_a_form(make_text, tmp_path):
    rng = Random(4)
    form = make_text(rng, 100)
    notes = [(make_text(rng, 100), f"P{patient}") for patient in range(50) for _ in range(3)]
    groups = read_groups(write_corpus([*notes, (f"Transfer. {notes[0][0]}", "P1")], tmp_path / "note"))
    assert_same_partition([groups[text] for text, _ in notes], [max(index // 3, 1) for index in range(150)])
    forms = [(f"{form} {patient}", f"P{patient}") for patient in range(50)]
    groups = read_groups(write_corpus(notes + forms, tmp_path / "form"))
    assert_same_partition([groups[text] for text, _ in notes], [patient for _, patient in notes])
    assert len(set(read_groups(write_corpus(forms, tmp_path / "only forms")).values())) == 1


@pytest.mark.parametrize("copy_count", [21, 300])
def test_splits_keep_each_cluster_on_one_side(make_text, copy_count):
    rng = Random(5)
    sources = make_daily_copies([make_text(rng, 120) for _ in range(10)], copy_count)
    pairs = [{"source": source} for source in sources]
    measures = {name: [rng.random() for _ in pairs] for name in ("source_oov", "summary_oov")}
    for indices in [
        *select_test_indices(pairs, measures, SplitSettings()).values(),
        select_validation_indices(pairs, 0),
    ]:
        assert list(Counter(index // copy_count for index in indices).values()) == [copy_count]


def test_demonstrations_exclude_the_query_cluster(make_text):
    rng = Random(6)
    words = make_text(rng, 1000).split()
    chain = [{"source": " ".join(words[start : start + 200])} for start in range(0, 800, 40)]
    others = [{"source": make_text(rng, 200)} for _ in range(20)]
    assert DemonstrationIndex(chain[1:] + others, None).find_nearest(chain[:1])[0] in others


def test_overlap_detector_matches_a_text_with_many_copies(documents):
    detector = OverlapDetector(make_daily_copies([" ".join(documents[:3])], 30))
    assert detector.has_overlap(" ".join(documents[:2]))
    assert not detector.has_overlap(documents[500])
