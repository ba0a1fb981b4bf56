"""The step against stock transformers and PEFT, and the loop in this process."""

import math
from dataclasses import replace
from unittest import mock

import numpy as np
import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy

from tests.support.tiny_models import FAMILIES
from tests.support.training_jobs import make_job, read_training_curve, replace_rows_with_examples
from vocab_ray.model.checks import compute_reference_nll
from vocab_ray.model.export import export_model
from vocab_ray.model.loading import has_tied_embeddings, load_model
from vocab_ray.model.rows import init_calibrated_embeddings
from vocab_ray.storage.model_files import ModelFiles
from vocab_ray.train import attention, parallelize
from vocab_ray.train.builder import build_adapted_model
from vocab_ray.train.checkpoint import TrainingState
from vocab_ray.train.embeddings import DenseEmbeddings, ReparameterizedEmbeddings
from vocab_ray.train.lm_head import PartiallyTrainableLMHead, differentiate_chunk_loss
from vocab_ray.train.loss import compute_cross_entropy
from vocab_ray.train.model import AdaptedModel
from vocab_ray.train.optimizers import Muon
from vocab_ray.train.packing import IGNORE_INDEX, Batch, mark_document_starts, pack_sequences
from vocab_ray.train.sampling import sample_shuffled_rows, select_by_token_coverage
from vocab_ray.train.trainer import run_training_job
from vocab_ray.vocabulary.edit import ChangedRow, VocabularyEdit

ROW_IDS = [5, 300, 7]
DOCUMENTS = [[5, 9, 300, 11, 7, 12], [400, 7, 7, 401], list(range(290, 440))]


def build_trainable_model(model):
    layers = {"input": model.get_input_embeddings(), "output": model.get_output_embeddings()}
    names = ["input"] if has_tied_embeddings(model) else ["input", "output"]
    adapted = AdaptedModel(
        model, ROW_IDS, {name: DenseEmbeddings(layers[name].weight[ROW_IDS]) for name in names}
    ).add_adapters(4, 2.0)
    for name, parameter in adapted.get_trainable_parameters().items():
        if name.endswith("up"):
            torch.nn.init.normal_(parameter, std=0.05)
    return adapted


@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradients_equal_those_of_peft_on_separate_documents(models, family):
    adapted = build_trainable_model(load_model(models[family]))
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", fan_in_fan_out=family == "gpt2")
    stock = peft.get_peft_model(load_model(models[family]), config).eval()
    body = stock.get_base_model().base_model
    reference_parameters = {}
    for name, parameter in adapted.body.named_parameters():
        layer, _, part = name.rpartition(".")
        if parameter.requires_grad:
            reference_parameters[parameter] = body.get_parameter(
                f"{layer}.lora_{'A' if part == 'down' else 'B'}.default.weight"
            )
            reference_parameters[parameter].data.copy_(parameter)
    matrices = {"input": stock.get_input_embeddings().weight, "output": stock.get_output_embeddings().weight}
    for matrix in matrices.values():
        matrix.requires_grad_()

    actual = adapted(Batch.from_documents(DOCUMENTS, [1] * 3), compute_cross_entropy)
    expected = sum(stock(ids := torch.tensor([d]), labels=ids).loss * (len(d) - 1) for d in DOCUMENTS)
    actual.backward(), expected.backward()
    torch.testing.assert_close(actual, expected)
    for parameter, reference in reference_parameters.items():
        torch.testing.assert_close(parameter.grad, reference.grad, atol=1e-3, rtol=1e-3)
    for name, rows in adapted.rows.items():
        torch.testing.assert_close(rows.plain.grad, matrices[name].grad[ROW_IDS], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_merged_weights_give_the_trained_losses(models, family, tmp_path):
    adapted, base = build_trainable_model(load_model(models[family])), ModelFiles.from_directory(models[family])
    for rows in adapted.rows.values():
        rows.plain.data += 0.3 * torch.randn_like(rows.plain)
    export_model(
        base, VocabularyEdit(base.config["vocab_size"], (), ()), adapted.export_state_dict(), ROW_IDS, 2.0, tmp_path
    )
    assert adapted.compute_token_nll(DOCUMENTS, [1] * 3)[0].tolist() == pytest.approx(
        compute_reference_nll(load_model(tmp_path), DOCUMENTS[0]), abs=1e-4
    )


@pytest.mark.parametrize("split", [[slice(0, 3)], [slice(0, 1), slice(1, 3)], [slice(i, i + 1) for i in range(3)]])
def test_step_loss_is_the_mean_over_scored_tokens_for_any_micro_batch_split(models, split):
    adapted, prompt_lengths = build_trainable_model(load_model(models["llama"])), [2, 3, 140]
    whole_batch = Batch.from_documents(DOCUMENTS, prompt_lengths)
    parameters = list(adapted.get_trainable_parameters().values())
    expected_gradients = torch.autograd.grad(adapted(whole_batch, compute_cross_entropy) / 15, parameters)
    packs = [Batch.from_documents(DOCUMENTS[part], prompt_lengths[part]) for part in split]
    loss = parallelize.accumulate_gradients(adapted, compute_cross_entropy, packs, len(whole_batch.scored_indices))
    torch.testing.assert_close(loss, torch.cat(adapted.compute_token_nll(DOCUMENTS, prompt_lengths)).mean())
    torch.testing.assert_close([parameter.grad for parameter in parameters], list(expected_gradients))


@pytest.mark.parametrize("family", FAMILIES)
def test_disabled_adapters_give_the_base_model(models, family):
    adapted, batch = build_trainable_model(load_model(models[family])), Batch.from_documents(DOCUMENTS[:1], [1])
    for rows in adapted.rows.values():
        rows.plain.data += 1
    adapted_loss = adapted(batch, compute_cross_entropy)
    with adapted.disable_adapters():
        base_nats = adapted(batch, rows={})
    assert base_nats.tolist() == pytest.approx(
        compute_reference_nll(load_model(models[family]), DOCUMENTS[0]), abs=1e-4
    )
    assert adapted(batch, compute_cross_entropy) == adapted_loss != base_nats.sum()


@given(size=st.integers(2, 40), replaced=st.integers(1, 40), has_bias=st.booleans())
def test_the_padded_head_gives_the_plain_loss_and_gradients(size, replaced, has_bias):
    torch.manual_seed(size)
    layer, ids = torch.nn.Linear(4, size, has_bias).requires_grad_(False), torch.randperm(size)[:replaced].sort()[0]
    hidden, rows = torch.randn(9, 4, requires_grad=True), torch.randn(len(ids), 4, requires_grad=True)
    head, targets = PartiallyTrainableLMHead(layer, ids), torch.randint(size, (9,))
    assert len(head.weight) % 8 == len(head.ids) % 8 == 0
    logits = torch.nn.functional.linear(hidden, layer.weight.index_copy(0, ids, rows), layer.bias)
    head.chunk_size = 4
    actual = head(
        hidden, rows, differentiate_chunk_loss(lambda x, tokens: cross_entropy(x, targets[tokens], reduction="sum"))
    )
    expected = cross_entropy(logits, targets, reduction="none")
    torch.testing.assert_close(*(torch.autograd.grad(loss, (hidden, rows)) for loss in (actual, expected.sum())))
    with torch.no_grad():
        torch.testing.assert_close((actual, head(hidden, rows, targets)), (expected.sum(), expected))


@given(length=st.integers(1, 300), groups=st.sampled_from([1, 3]))
def test_blocked_attention_equals_the_fused_kernel(length, groups):
    torch.manual_seed(length)
    query, key, value = torch.randn(2 * groups, length, 8), torch.randn(2, length, 8), torch.randn(2, length, 8)
    torch.testing.assert_close(
        attention._attend_in_blocks(query, key, value, 0.3), attention._attend_document(query, key, value, 0.3, None)
    )


@given(st.lists(st.integers(2, 40), min_size=2, max_size=20), st.integers(2, 4), st.booleans())
def test_packing_predicts_each_token_from_its_own_document(lengths, context, has_start):
    start = [0] * has_start
    documents = [start + [1000 * (number + 1) + position for position in range(n)] for number, n in enumerate(lengths)]
    pack = Batch.from_packed_rows(pack_sequences(mark_document_starts(documents), context, start))
    assert sum(pack.lengths) == len(pack.ids)
    assert max(pack.lengths) <= context
    for ids, targets in zip(pack.ids.split(pack.lengths), pack.targets.split(pack.lengths), strict=True):
        assert len({index // 1000 for index in [*ids.tolist(), *targets.tolist()] if index > 0}) <= 1
        assert not has_start or ids[0] == 0
        assert all(t in (IGNORE_INDEX, i + 1) or i == 0 for i, t in zip(ids.tolist(), targets.tolist(), strict=True))


def test_a_short_run_is_shown_every_new_token():
    rng = np.random.default_rng(0)
    rows = rng.integers(0, 100, (2000, 17))
    rows[rng.choice(2000, 20, replace=False), 3] = new_ids = np.arange(100, 120)
    assert np.isin(new_ids, select_by_token_coverage(rows, 32, new_ids.tolist(), rng)).all()
    assert not np.isin(new_ids, sample_shuffled_rows(rows, 25, rng)).all()


@pytest.fixture(scope="module")
def job(models, corpus, tmp_path_factory):
    job = make_job(models["llama"], corpus, tmp_path_factory.mktemp("job"))
    run_training_job(job)
    return job


def test_training_helps_and_keeps_only_the_best(job):
    state = TrainingState.load(job.output_directory)
    assert state.outcome == "complete"
    assert state.curve[-1]["bits_per_byte"] < state.curve[0]["bits_per_byte"]
    assert [path.name for path in job.output_directory.glob("*-*")] == [f"best-{state.best_step}.safetensors"]


def test_an_interrupted_run_resumes_to_the_same_losses(job, tmp_path, monkeypatch):
    step, calls = parallelize.DataParallelBackend.step, []

    def interrupt_step(engine, *arguments):
        calls.append(1)
        if len(calls) == 12:
            raise KeyboardInterrupt
        return step(engine, *arguments)

    monkeypatch.setattr(parallelize.DataParallelBackend, "step", interrupt_step)
    repeated_job = replace(job, output_directory=tmp_path)
    with pytest.raises(KeyboardInterrupt):
        run_training_job(repeated_job)
    assert 0 < TrainingState.load(tmp_path).step < 12
    run_training_job(repeated_job)
    assert read_training_curve(repeated_job) == read_training_curve(job)


def test_gradient_checkpointing_recomputes_blocks_and_keeps_the_losses(job, tmp_path):
    with mock.patch.object(attention, "_attend_document", wraps=attention._attend_document) as attend:
        run_training_job(replace(job, output_directory=tmp_path / "plain"))
        plain_call_count = attend.call_count
        run_training_job(
            repeated_job := replace(
                job, output_directory=tmp_path / "again", config=replace(job.config, gradient_checkpointing=True)
            )
        )
    assert attend.call_count - plain_call_count > 1.5 * plain_call_count
    assert read_training_curve(repeated_job)[-1] == pytest.approx(read_training_curve(job)[-1])


def test_example_loss_is_the_mean_over_answer_tokens(job, tmp_path):
    example_job = replace_rows_with_examples(job, tmp_path)
    run_training_job(
        frozen_job := replace(example_job, config=replace(job.config, learning_rate=0, row_learning_rate=0))
    )
    batch = frozen_job.build_batch(frozen_job.load_sequences()[: job.config.rows_per_step])
    with torch.no_grad():
        assert read_training_curve(frozen_job)[1][1] == pytest.approx(
            float(build_adapted_model(frozen_job)(batch).mean())
        )


def test_a_run_that_gets_worse_stops_early_with_its_best(job, tmp_path):
    gradient_ascent = replace(job.config, patience=1, learning_rate=-0.01, row_learning_rate=0)
    run_training_job(replace(job, output_directory=tmp_path, config=gradient_ascent))
    state = TrainingState.load(tmp_path)
    assert (state.outcome, state.best_step, len(state.curve)) == ("stopped early", 0, 2)
    assert state.get_best_weights_path(tmp_path).exists()


def test_a_non_finite_loss_stops_the_run(job, tmp_path):
    run_training_job(replace(job, output_directory=tmp_path, config=replace(job.config, learning_rate=math.inf)))
    assert TrainingState.load(tmp_path).outcome == "diverged"


def test_a_later_round_starts_where_the_first_ended(job, tmp_path):
    run_training_job(
        later_job := replace(
            job,
            output_directory=tmp_path,
            initial_checkpoint=TrainingState.load(job.output_directory).get_best_weights_path(job.output_directory),
        )
    )
    assert read_training_curve(later_job)[0][2] == pytest.approx(min(score for _, _, score in read_training_curve(job)))
    assert (
        read_training_curve(later_job)[1][1] < read_training_curve(job)[1][1]
    )  # the same rows again, so the training loss is what must fall


def test_train_minimizes_the_loss_that_it_is_given(job, tmp_path):
    def compute_log_partition(model, batch, rows):
        chunk_loss = differentiate_chunk_loss(lambda logits, _: logits.logsumexp(-1).sum())
        return model.sum_chunk_losses(model.compute_hidden_states(batch, rows), rows, chunk_loss)

    run_training_job(custom_job := replace(job, output_directory=tmp_path), compute_loss=compute_log_partition)
    losses = [loss for _, loss, _ in read_training_curve(custom_job)[1:]]
    assert losses[-1] < losses[0]
    assert read_training_curve(custom_job)[-1][2] > read_training_curve(job)[-1][2]


@pytest.mark.parametrize("shape", [(8, 40), (40, 8)])
def test_batched_muon_matches_torch(shape):
    torch.manual_seed(0)
    actual, expected = ([torch.nn.Parameter(torch.zeros(shape)) for _ in range(3)] for _ in range(2))
    reference = torch.optim.Muon(expected, lr=0.1, weight_decay=0, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    optimizers = [Muon(actual, 0.1, torch.float32), reference]
    for _ in range(3):
        for first, second in zip(actual, expected, strict=True):
            first.grad = torch.randn(shape)
            second.grad = first.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    error = (torch.stack(actual) - torch.stack(expected)).norm() / torch.stack(expected).norm()
    assert error < 0.03  # torch iterates in bfloat16


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_calibrated_rows_score_frequent_continuations_higher_and_share_updates(models, family):
    model = load_model(models[family])
    rows = tuple(ChangedRow(index, str(index), (10, 20), 1, None, "added") for index in (100, 101))
    token_counts = np.ones(len(model.get_input_embeddings().weight))
    token_counts[[100, 101]] = 400, 4
    hidden = torch.randn(500, 32, generator=torch.Generator().manual_seed(0)) + 1
    initial_values = init_calibrated_embeddings(
        model, VocabularyEdit(len(token_counts), rows, ()), hidden, token_counts
    )
    values = initial_values.get("output", initial_values["input"])
    embeddings = ReparameterizedEmbeddings(**values)
    torch.testing.assert_close(embeddings(), values["start"])
    frequent_logit, rare_logit = (hidden.mean(0) @ embeddings().T).tolist()
    assert frequent_logit - rare_logit == pytest.approx(math.log(400.5 / 4.5) / 2, abs=1e-3)
    embeddings()[0].sum().backward()
    torch.optim.SGD(embeddings.parameters(), lr=0.1).step()
    assert not torch.allclose(embeddings()[1], values["start"][1])


def test_training_is_independent_of_the_callers_grad_mode_and_rng(job, tmp_path):
    rng_state = torch.get_rng_state()
    with torch.no_grad():
        run_training_job(repeated_job := replace(job, output_directory=tmp_path))
    assert read_training_curve(repeated_job) == read_training_curve(job)
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_a_step_that_runs_out_of_memory_is_repeated_with_the_same_result(job, tmp_path):
    def compute_loss_in_small_memory(model, batch, rows):
        is_checkpointing = "forward" in vars(model.get_blocks()[0])
        if len(batch.ids) > job.config.context or not is_checkpointing:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return compute_cross_entropy(model, batch, rows)

    run_training_job(job)
    run_training_job(small_job := replace(job, output_directory=tmp_path), compute_loss=compute_loss_in_small_memory)
    for point, expected in zip(read_training_curve(small_job)[1:], read_training_curve(job)[1:], strict=True):
        assert point == pytest.approx(expected, rel=1e-4)
