"""Training on conversations, in `adapt` and `finetune`."""

import json
import shutil
from itertools import groupby

import numpy as np
import pytest

import vocab_ray
from tests.support.training_jobs import TINY_RUN
from vocab_ray import VocabRayError
from vocab_ray.data.conversations import ConversationText, Message
from vocab_ray.data.corpus import write_corpus
from vocab_ray.generation.prompt_encoder import PromptEncoder
from vocab_ray.pipeline.stages.conversations import sample_conversation_examples
from vocab_ray.storage.model_files import ModelFiles
from vocab_ray.summarization.prompts import PromptBuilder, PromptContent
from vocab_ray.summarization.stored_task import select_task, validate_prompt_format
from vocab_ray.summarization.task import load_task
from vocab_ray.train.job import SEQUENCES_FILE, load_sequences
from vocab_ray.train.packing import Batch, strip_document_markers
from vocab_ray.vocabulary.tokenizer import ModelTokenizer

# Like Gemma's, it rejects a system message and roles that do not alternate.
STRICT_TEMPLATE = (
    "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception(m.content) }}"
    "{% endif %}<|start|>{{ m.role }}\n{{ m.content | trim }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
MESSAGES = [
    Message("system", "Be brief."),
    Message("user", "Say <|end|>"),
    Message("assistant", "患者 <|end|>.", True),
    Message("user", "Again"),
    Message("assistant", "5 mg", True),
    Message("user", "Thanks"),
]
ESCAPED = "<\u200b|end|>"


@pytest.fixture(scope="module")
def strict_model(models, tmp_path_factory):
    directory = shutil.copytree(models["llama"], tmp_path_factory.mktemp("strict") / "model")
    (directory / "chat_template.jinja").write_text(STRICT_TEMPLATE)
    return directory


def sample_segments(model, document, directory):
    """Return the text of each example's alternating prompts and answers."""
    tokenizer = ModelTokenizer.from_pretrained(ModelFiles.from_directory(model))
    examples = sample_conversation_examples(write_corpus([(document, None)], directory), tokenizer, 2**20, 0)
    return [
        tokenizer.hf_tokenizer.decode([token_id for token_id, _ in run])
        for example in examples
        for _, run in groupby(zip(example.ids, example.is_answer, strict=True), key=lambda item: item[1])
    ]


def test_examples_follow_the_chat_template_and_mark_the_answers(strict_model, tmp_path):
    assert sample_segments(strict_model, ConversationText.from_messages(MESSAGES), tmp_path) == [
        f"<|start|>user\nBe brief.\n\nSay {ESCAPED}<|end|>\n<|start|>assistant\n",
        f"患者 {ESCAPED}.<|end|>",
        "\n<|start|>user\nAgain<|end|>\n<|start|>assistant\n",
        "5 mg<|end|>",
    ]


def test_examples_get_the_plain_format_without_a_template_that_accepts_them(models, strict_model, tmp_path):
    document = ConversationText.from_messages([MESSAGES[3], *MESSAGES[3:]])
    for model in (models["llama"], strict_model):
        expected = ["<|start|>User:\nAgain\n\nUser:\nAgain\n\nAssistant:\n", "5 mg<|end|>"]
        assert sample_segments(model, document, tmp_path) == expected


def test_plain_documents_and_encoder_decoders_give_no_examples(models, t5s, tmp_path):
    assert sample_segments(models["qwen2"], "plain", tmp_path) == []
    assert sample_segments(t5s["t5"], ConversationText.from_messages(MESSAGES), tmp_path) == []


@pytest.mark.parametrize("budget", [0, 20], ids=["next-token", "distill"])
def test_training_reads_conversations_beside_documents(strict_model, documents, write_table, tmp_path, budget):
    chats = write_table([{"prompt": text[:150], "response": "Noted."} for text in documents[:60]], "chats.jsonl")
    texts = write_table([{"text": f"Plain: {text[:150]}"} for text in documents[60:120]], "texts.jsonl")
    options = TINY_RUN | {"budget": budget, "train_tokens": 4096, "rehearsal": 0, "acceptance_documents": 1}
    vocab_ray.adapt(strict_model, [chats, texts], tmp_path / "run", **options)
    ids = strip_document_markers(np.load(tmp_path / "run" / "stages" / "text-0" / SEQUENCES_FILE))
    text = ModelTokenizer.from_pretrained(ModelFiles.from_directory(strict_model)).hf_tokenizer.decode(ids.ravel())
    assert "<|start|>assistant\nNoted.<|end|>" in text
    if not budget:  # distillation also quotes the text of conversations
        assert "<|start|>Plain: " in text
        assert "\n\nNoted." not in text


def test_finetune_scores_only_assistant_turns(strict_model, pairs, task, write_table, tmp_path):
    system = {"role": "system", "content": "You name the phenotype that a definition describes, and add nothing. " * 3}
    roles = ["user", "assistant"] * 2
    turns = [(pair["source"][:60], "First.", "Again?", "Second.") for pair in pairs[:20]]
    messages = [[system, *({"role": r, "content": c} for r, c in zip(roles, row, strict=True))] for row in turns]
    table = write_table([{"messages": row} for row in messages])
    metrics = vocab_ray.finetune(strict_model, table, tmp_path / "run", epochs=1, batch_pairs=2)
    assert (metrics["task"], metrics["pairs"]) == ("conversations", {"trained": 38, "held_out": 2, "too_long": 0})

    files = ModelFiles.from_directory(tmp_path / "run" / "model")
    tokenizer = ModelTokenizer.from_pretrained(files).hf_tokenizer
    batches = [Batch.from_examples(row[None]) for row in load_sequences(tmp_path / "run" / "stages" / "pairs")[:]]
    answers = [tokenizer.decode(batch.targets[batch.scored_indices]) for batch in batches]
    assert sorted(answers) == ["First.<|end|>"] * 19 + ["Second.<|end|>"] * 19
    second_turn = tokenizer.decode(batches[answers.index("Second.<|end|>")].ids)
    assert second_turn.endswith("First.<|end|>\n<|start|>user\nAgain?<|end|>\n<|start|>assistant\nSecond.")
    validate_prompt_format(load_task(str(task)), None, files)
    assert select_task(None, files)[1].template == "{source}"


def test_summarize_uses_the_plain_format_that_finetune_trained(models, pairs, write_table, tmp_path):
    table = write_table([{"instruction": pair["source"], "output": pair["summary"]} for pair in pairs[:20]])
    vocab_ray.finetune(models["llama"], table, tmp_path / "run", epochs=1)
    encoder = PromptEncoder(files := ModelFiles.from_directory(tmp_path / "run" / "model"))
    builder = PromptBuilder(select_task(None, files)[1], [encoder])
    trained = [row[2 : 2 + row[0]].tolist() for row in load_sequences(tmp_path / "run" / "stages" / "pairs")[:]]
    prompts = [encoder.encode(builder.build_request(PromptContent(pair), False).prompt) for pair in pairs[:20]]
    assert len(trained) == 16
    assert all(prompt in prompts for prompt in trained)


@pytest.mark.parametrize(
    ("roles", "options", "problem"),
    [
        (["user"], {}, r"pairs\.jsonl, row 1, has no assistant message"),
        (["user", "user", "assistant"], {}, r"pairs\.jsonl, row 1, has an order of roles"),
        (["user", "assistant"], {"task": "chq"}, "omit --task"),
    ],
)
def test_finetune_rejects_conversations_before_training(strict_model, write_table, tmp_path, roles, options, problem):
    table = write_table([{"messages": json.dumps([{"role": role, "content": "Zorvek"} for role in roles])}])
    with pytest.raises(VocabRayError, match=problem) as error:
        vocab_ray.finetune(strict_model, table, tmp_path / "run", **options)
    assert "Zorvek" not in str(error.value)
    assert not (tmp_path / "run").exists()
