"""Reading conversations in every layout and file format."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vocab_ray import VocabRayError
from vocab_ray.data.conversations import ConversationText, Message, restore_messages
from vocab_ray.data.documents import read_documents
from vocab_ray.data.settings import CorpusSettings
from vocab_ray.data.sources import find_sources
from vocab_ray.pipeline.stages.corpus import read_corpus

EXPECTED = [Message("system", "Be brief."), Message("user", 'Dose?\n\nGive "5 mg".'), Message("assistant", "5", True)]
OPENAI = [{"role": message.role, "content": message.content} for message in EXPECTED]
SHAREGPT = [{"from": "human", "value": EXPECTED[1].content}, {"from": "gpt", "value": " 5\r\n"}]
PARTS = [
    {"role": role, "content": [{"type": "text", "text": line} for line in message.content.split("\n")]}
    for role, message in zip(("developer", "user", "assistant"), EXPECTED, strict=True)
]
ROWS = {
    "openai": {"messages": OPENAI},
    "parts": {"messages": PARTS},
    "sharegpt": {"conversations": SHAREGPT, "system": "Be brief."},
    "response": {"System": "Be brief.", "Prompt": EXPECTED[1].content, "Response": 5},
    "completion": {"system": "Be brief.", "prompt": EXPECTED[1].content, "completion": "5"},
    "alpaca": {"system": "Be brief.", "instruction": "Dose?", "input": 'Give "5 mg".', "output": "5"},
}


def write_rows(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            cells = [[json.dumps(cell) if isinstance(cell, list) else cell for cell in row.values()] for row in rows]
            csv.writer(file, delimiter=";").writerows([rows[0], *cells])
    else:
        path.write_text(json.dumps(rows) if path.suffix == ".json" else "\n".join(map(json.dumps, rows)))
    return path


def read_all_documents(path, **options):
    settings = CorpusSettings(**options)
    return list(read_documents(find_sources(path, settings), settings))


@pytest.mark.parametrize("suffix", ["jsonl", "json", "parquet", "csv"])
@pytest.mark.parametrize("layout", ROWS)
def test_every_layout_and_format_gives_the_same_messages_and_groups(layout, suffix, tmp_path):
    path = write_rows(tmp_path / f"chats.{suffix}", [{"patient_id": number, **ROWS[layout]} for number in range(3)])
    expected = [(EXPECTED, str(number)) for number in range(3)]
    assert [(text.messages, group) for text, group in read_all_documents(path)] == expected


def test_a_text_column_takes_precedence_unless_another_is_named(write_table):
    path = write_table([{"text": "plain", "messages": OPENAI, "chat": OPENAI}])
    assert read_all_documents(path) == [("plain", None)]
    assert read_all_documents(path, text_column="chat")[0][0].messages == EXPECTED
    with pytest.raises(VocabRayError, match="no column 'note'"):
        read_all_documents(path, text_column="note")


def test_prompts_and_completions_may_be_message_lists(write_table):
    path = write_table([{"prompt": OPENAI[:2], "completion": OPENAI[2:]}])
    assert read_all_documents(path)[0][0].messages == EXPECTED


def test_a_greeting_and_a_message_of_weight_zero_are_not_answers(write_table):
    path = write_table([{"messages": [OPENAI[2], OPENAI[1], OPENAI[2] | {"weight": 0}, *OPENAI[1:]]}])
    assert [message.is_answer for message in read_all_documents(path)[0][0].messages] == [False] * 4 + [True]


@pytest.mark.parametrize(
    ("messages", "problem"),
    [
        ("[Zorvek", "is not valid JSON"),
        ({"Zorvek": 1}, "holds dict, not a list"),
        (["Zorvek"], "message 1, is str"),
        ([{"role": "Zorvek", "content": "Zorvek"}], "needs a 'role'"),
        ([OPENAI[1], {"role": "assistant", "text": "Zorvek"}], "message 2, has no 'content'"),
        ([{"role": "user", "content": {"Zorvek": 1}}], "holds dict, not text"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": "Zorvek"}]}], "part 1, is not text"),
        ([{"role": "assistant", "tool_calls": [{"name": "Zorvek"}]}], "is a tool call"),
    ],
)
def test_an_error_names_the_file_and_row_and_quotes_no_text(messages, problem, write_table):
    with pytest.raises(VocabRayError, match=rf"chats\.jsonl, row 2, .*{problem}") as error:
        read_all_documents(write_table([{"messages": OPENAI}, {"messages": messages}], "chats.jsonl"))
    assert "zorvek" not in str(error.value).casefold()


@given(st.lists(st.builds(Message, st.sampled_from(["user", "assistant"]), st.text(" \na患😀", max_size=4))))
def test_messages_are_restored_from_their_text_and_turns(messages):
    text = ConversationText.from_messages([*messages, EXPECTED[2]])
    assert restore_messages(str(text), text.serialize_turns()) == text.messages


def test_conversations_are_split_as_their_contents_are(documents, write_table, write_corpus, tmp_path):
    turns = [(text, text[:40].strip()) for text in documents[:100] + documents[:10]]
    paths = {
        "chats": write_table([{"prompt": prompt, "response": response} for prompt, response in turns]),
        "texts": write_corpus(["\n\n".join(turn) for turn in turns]),
    }
    for name in paths:
        (tmp_path / name).mkdir()
    chats, texts = (
        read_corpus(find_sources(path, CorpusSettings()), CorpusSettings(), tmp_path / name)
        for name, path in paths.items()
    )
    assert (chats.size, chats.duplicates, chats.read_held_out()) == (
        texts.size,
        texts.duplicates,
        texts.read_held_out(),
    )
    assert (chats.conversations, texts.conversations) == (110, 0)
    assert chats.digest != texts.digest
    sample = [ConversationText.from_messages(messages) for messages in chats.sample_training_conversations(2**30)]
    assert sample == next(texts.sample_training_documents(2**30))["text"].to_pylist()
    assert set(sample).isdisjoint(chats.read_held_out())
