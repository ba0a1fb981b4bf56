"""Distillation against stock transformers as the teacher, and the examples that it trains on."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.training_jobs import make_job
from vocab_ray.model.loading import load_model
from vocab_ray.train import distillation
from vocab_ray.train.builder import build_adapted_model, build_loss
from vocab_ray.train.optimizers import build_optimizers
from vocab_ray.train.packing import IGNORE_INDEX, Batch, Example, pack_examples
from vocab_ray.train.parallelize import DataParallelBackend
from vocab_ray.train.tasks import build_quoting_example
from vocab_ray.vocabulary.edit import ChangedRow, VocabularyEdit

EDIT = VocabularyEdit(10, (ChangedRow(10, "", (1, 2), 1, None, ""), ChangedRow(3, "", (1, 2, 4), 1, None, "")), ())
EXAMPLES = st.builds(
    lambda prompt, answer, is_quotation: Example(
        prompt + answer, [False] * len(prompt) + [True] * len(answer), is_quotation
    ),
    st.lists(st.integers(0, 10), min_size=1, max_size=8),
    st.lists(st.integers(0, 10), min_size=1, max_size=8),
    st.booleans(),
)


@pytest.fixture(scope="module", params=["read", "write"])
def job(request, models, corpus, tmp_path_factory):
    directory = tmp_path_factory.mktemp("distillation")
    return make_job(models["llama"], corpus, directory, training="distill", new_tokens=request.param, context=128)


@given(examples=st.lists(EXAMPLES, min_size=1, max_size=6), context=st.integers(2, 24))
def test_every_packed_document_is_a_prefix_of_an_example_with_its_flags(examples, context):
    batch = Batch.from_packed_rows(pack_examples(examples, context, 3))
    columns = (batch.ids, batch.targets, batch.is_answer, batch.is_quotation)
    for ids, targets, is_answer, is_quotation in zip(*(c.split(batch.lengths) for c in columns), strict=True):
        count = int((targets != IGNORE_INDEX).sum())
        actual = [ids[0].item(), *targets[:count].tolist()], is_answer[:count].tolist(), is_quotation[:count].tolist()
        flags = [example.is_answer[1 : count + 1] for example in examples]
        assert actual in [
            (example.ids[: count + 1], answers, [flag and example.is_quotation for flag in answers])
            for example, answers in zip(examples, flags, strict=True)
        ]
        assert not is_answer[count:].any()


@given(documents=st.lists(st.lists(st.integers(0, 10), min_size=2, max_size=9), min_size=1, max_size=4))
def test_each_teacher_position_has_read_the_same_text_as_the_student(documents):
    def list_scored_prefixes(batch):
        parts = zip(batch.ids.split(batch.lengths), batch.targets.split(batch.lengths), strict=True)
        return [ids[: i + 1].tolist() for ids, targets in parts for i in (targets != IGNORE_INDEX).nonzero()[:, 0]]

    batch = Batch.from_documents(documents, [len(document) // 2 for document in documents])
    expected = [EDIT.expand_ids(prefix) for prefix in list_scored_prefixes(batch)]
    assert list_scored_prefixes(distillation.build_teacher_batch(batch, EDIT)) == expected


@given(words=st.lists(st.text("abé。.", min_size=1, max_size=5), min_size=1, max_size=40), seed=st.integers(0, 99))
def test_a_quoting_answer_has_only_the_passages_text(words, seed):
    passage = " ".join(words)
    example = build_quoting_example(passage, np.random.default_rng(seed), is_chat=True)
    assert passage in example.prompt
    assert example.answer and set(example.answer.split()) <= set(words)
    assert not example.is_quotation or passage.endswith(example.answer)


def test_answers_hold_new_tokens_only_if_the_model_writes_them(job):
    batch = job.build_batch(np.array(job.load_sequences()))
    is_new = torch.isin(batch.targets, torch.tensor(job.edit.ids))
    assert is_new[~batch.is_answer].any()
    assert is_new[batch.is_answer].any() != job.edit.is_read_only
    assert 0 < batch.is_quotation.sum() < batch.is_answer.sum()


@pytest.mark.parametrize("is_quotation", [False, True])
def test_the_output_loss_equals_its_definition_with_a_stock_teacher(job, models, is_quotation, monkeypatch):
    monkeypatch.setattr(distillation, "_HIDDEN_STATE_WEIGHT", 0)
    edit, model = job.edit, build_adapted_model(job)
    row = next(row for row in edit.rows if len(row.pieces) == 2)
    prompt, answer = [50, edit.ids[-1], 60], edit.to_output_ids([row.id, row.pieces[0], 70])
    ids, flags = prompt + answer, [False] * len(prompt) + [True] * len(answer)
    batch = Batch.from_packed_rows(pack_examples([Example(ids, flags, is_quotation)], len(ids) - 1, 1))
    for adapter in model.get_adapters():
        torch.nn.init.normal_(adapter.up, std=0.05)
    rows = model.compute_rows()
    output_matrix = torch.zeros(edit.total_rows, model.head.weight.shape[1])
    output_matrix[: edit.base_rows] = model.head.weight[: edit.base_rows]
    output_matrix[edit.ids] = rows.get("output", rows["input"])
    student = (model.compute_hidden_states(batch, rows) @ output_matrix.T).softmax(-1)

    teacher_model, expected = load_model(models["llama"]), 0
    first_pieces = torch.tensor([edit.expand_ids([token_id])[0] for token_id in range(edit.total_rows)])
    for index, (probabilities, target) in enumerate(zip(student, ids[1:], strict=True), 1):
        teacher = torch.zeros(edit.total_rows)
        teacher[: edit.base_rows] = teacher_model(torch.tensor([edit.expand_ids(ids[:index])])).logits[0, -1].exp()
        teacher[edit.ids] = 0
        if not edit.is_read_only:
            pieces = tuple(edit.expand_ids([ids[index - 1]]))
            merged = {other.pieces[-1] for other in edit.rows if other.pieces[:-1] == pieces}
            teacher[list(merged - {int(first_pieces[target])})] = 0
            choice = probabilities[target] / probabilities[first_pieces == first_pieces[target]].sum()
            probabilities = torch.zeros_like(teacher).index_add(0, first_pieces, probabilities)
        if is_quotation and flags[index]:
            teacher = (torch.arange(edit.total_rows) == first_pieces[target]).float()
        teacher, support = (teacher / teacher.sum()).detach(), teacher > 0
        loss = teacher[support] @ (teacher[support] / probabilities[support]).log()
        weight = distillation._ANSWER_WEIGHT if flags[index] else int(not edit.is_read_only)
        expected += weight * (loss if edit.is_read_only else loss - choice.log())

    actual, parameter = model(batch, build_loss(job)), model.rows["input"].own
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
    gradients = [torch.autograd.grad(loss, parameter)[0] for loss in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


def test_an_untrained_reader_has_no_loss_on_text_without_new_tokens(job):
    ids = [token_id for token_id in range(40, 60) if token_id not in job.edit.ids]
    model = build_adapted_model(job)
    batch = Batch.from_packed_rows(pack_examples([Example(ids, [False] * len(ids))], len(ids) - 1, 1))
    assert model(batch, distillation.ReadingLoss(job.edit, torch.tensor(1e-3))).item() == pytest.approx(0, abs=1e-6)


def test_training_lowers_the_distillation_loss(job):
    model, compute_loss = build_adapted_model(job), build_loss(job)
    batch = job.build_batch(np.array(job.load_sequences()[:2]))
    backend = DataParallelBackend(model, build_optimizers(model, "muon", 1e-3, job.config.row_learning_rate))
    losses = [backend.step(compute_loss, [batch], len(batch.scored_indices)).item() for _ in range(10)]
    assert losses[-1] < losses[4] < losses[0]
