"""With default settings, no identifier reaches a token or a word list."""

from collections import defaultdict

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import vocab_ray
from tests.support.patient_notes import STYLES, find_leaks, generate_notes
from vocab_ray.storage.model_files import find_model
from vocab_ray.vocabulary.contexts import compute_context_masks, count_after_titles, count_contexts
from vocab_ray.vocabulary.edit import VocabularyEdit
from vocab_ray.vocabulary.spans import SpanSplitter
from vocab_ray.vocabulary.tokenizer import ModelTokenizer

# The Japanese styles have their own test, and docs/privacy.md states their limits.
PROTECTED_STYLES = [style for style in STYLES if not style.startswith("japanese")]


@pytest.fixture
def learn_tokens(models, t5s, write_corpus, tmp_path):
    def learn(texts, family="llama", **options):
        model = (models | t5s)[family]
        vocab_ray.vocab(model, write_corpus(texts), tmp_path / "out", weights=False, **options)
        base = ModelTokenizer.from_file(find_model(model, with_weights=False))
        rows = VocabularyEdit.load(tmp_path / "out").rows
        return {base.token_to_bytes(row.token).decode(errors="ignore"): row.count for row in rows}

    return learn


@pytest.fixture(scope="module")
def bodies(documents):
    return [text.partition("\nGive")[0] for text in documents]


@pytest.fixture(scope="module")
def mixed_notes(bodies):
    styles = [style for style in PROTECTED_STYLES if not style.startswith("lowercase")]
    return [note for index, style in enumerate(styles) for note in generate_notes(bodies[index * 64 :], style, 8, 8)]


@pytest.mark.parametrize(
    ("style", "patient_count", "note_count"),
    [*((style, 4, 120) for style in PROTECTED_STYLES), ("dictionary_names", 40, 8), ("lowercase_header", 40, 8)],
)
def test_phrases_overlap_no_identifier(learn_tokens, bodies, style, patient_count, note_count):
    notes = generate_notes(bodies, style, patient_count, note_count)
    tokens = learn_tokens([note.text for note in notes], method="phrases")
    assert len(tokens) > 500
    assert find_leaks(tokens, notes) == []


@pytest.mark.parametrize(
    ("family", "method"),
    [("gpt2", "words"), ("mistral", "phrases"), ("qwen2", "paper"), ("gpt2", "paper-unfiltered"), ("t5", "words")],
)
def test_vocab_learns_no_identifier_in_any_method_or_family(learn_tokens, mixed_notes, family, method):
    tokens = learn_tokens([note.text for note in mixed_notes], family, method=method)
    assert len(tokens) > 300
    assert find_leaks(tokens, mixed_notes) == []
    assert not any(character.isdigit() for token in tokens for character in token)


@pytest.mark.parametrize("style", ["japanese_header", "japanese_honorific", "japanese_prose"])
def test_detector_masks_japanese_names_with_a_label_or_honorific(learn_tokens, bodies, style):
    clauses = [f"{body[:150]}。{body[150:300]}" for body in bodies]
    notes = generate_notes(clauses, style, 10, 30)
    tokens = learn_tokens([note.text for note in notes])
    assert len(tokens) > 100
    assert find_leaks(tokens, notes) == []


def test_join_capitalised_allows_names_and_the_detector_finds_them(learn_tokens, bodies):
    notes = generate_notes(bodies, "labelled", 4, 120)
    tokens = learn_tokens([note.text for note in notes], join_capitalised=True)
    last_name = notes[0].text.partition(" |")[0].split()[-1]
    assert any(last_name[-4:] in token for token in find_leaks(tokens, notes))


@pytest.mark.parametrize("compare", [False, True])
def test_audit_prints_no_identifier(models, bodies, write_corpus, compare):
    notes = generate_notes([body[:100] for body in bodies], "mixed_case", 2, 120)
    result = vocab_ray.audit(models["gpt2"], write_corpus([note.text for note in notes]), compare=compare)
    words = next(iter(result["pieces"].values())) if compare else [entry["word"] for entry in result["worst_words"]]
    assert len(words) >= 5
    assert find_leaks(words, notes) == []


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_include_overrides_the_name_mask(learn_tokens, bodies, tmp_path, family):
    texts = [body.replace(" ", " Marfanoid ", 1) for body in bodies[:200]]
    (terms := tmp_path / "terms.txt").write_text("Marfanoid")
    assert " Marfanoid" not in learn_tokens(texts, family)
    assert learn_tokens(texts, family, include=terms)[" Marfanoid"] > 150


def test_detector_allows_acronyms_defined_in_parentheses(learn_tokens, bodies):
    texts = [body.replace(" of ", " (QZX) ", 1).replace(" the ", " QZX ").replace(" a ", " ZQJ ") for body in bodies]
    tokens = learn_tokens(texts)
    assert " QZX" in tokens
    assert " ZQJ" not in tokens


@given(st.lists(st.lists(st.sampled_from([" a", " of", " Dr", ".", " Li"]), min_size=1), min_size=1, max_size=6))
def test_context_statistics_are_bounded_by_exact_counts_and_ignore_held_out_documents(span_lists):
    def compute_statistics(texts, training_count):
        spans, lengths = SpanSplitter.create_generic().split_texts(pa.array(texts))
        arguments = (spans, lengths, pa.array(range(len(texts))).to_numpy() < training_count)
        values = zip(compute_context_masks(*arguments), count_after_titles(*arguments), strict=True)
        return {span: value for span, value in zip(spans.dictionary.to_pylist(), values, strict=True) if value[0]}

    texts = ["".join(spans).replace("..", ". a.").replace("..", ". a.") for spans in span_lists]
    left_contexts = defaultdict(set)
    for text in texts:
        spans = SpanSplitter.create_generic().split_texts(pa.array([text]))[0].to_pylist()
        for index, span in enumerate(spans):
            left_contexts[span].add(tuple(spans[max(index - 2, 0) : index]))
    statistics = compute_statistics(texts, len(texts))
    assert statistics == compute_statistics([*texts[::-1], " of Dr Li a"], len(texts))
    assert all(1 <= count_contexts(mask) <= len(left_contexts[span]) for span, (mask, _) in statistics.items())
    assert statistics.get(" Li", (0, 0))[1] == sum(text.count("Dr Li") + text.count("Dr. Li") for text in texts)
