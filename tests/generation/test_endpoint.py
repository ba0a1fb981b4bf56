"""What is sent to an OpenAI-compatible endpoint, and which of its replies count as results."""

import json
from collections import Counter

import pytest

import vocab_ray
from tests.support.endpoint import serve_mock_endpoint
from vocab_ray import VocabRayError
from vocab_ray.cli import formatting


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "vocab-ray"


@pytest.fixture
def run_summarize(pairs, task, write_table, tmp_path):
    table = write_table(pairs[:4])
    return lambda url, **options: vocab_ray.summarize(
        "closed", table, tmp_path / "out.jsonl", task=task, endpoint=url, **options
    )


def make_responder(pairs, replies):
    """Return `replies[index]` for the pair at that index, and the reference summary for the others."""

    def respond(prompt):
        index = next(index for index, pair in enumerate(pairs) if pair["source"] in prompt)
        return replies.get(index, pairs[index]["summary"])

    return respond


@pytest.mark.parametrize(("key", "expected"), [(None, None), ("own-key\n", "Bearer own-key")])
def test_only_the_endpoints_own_key_is_sent(run_summarize, monkeypatch, key, expected):
    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_ADMIN_KEY", "VOCAB_RAY_API_KEY"):
        monkeypatch.setenv(name, "foreign")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: Bearer foreign\nX-Secret: foreign")
    monkeypatch.setenv("VOCAB_RAY_ENDPOINT_KEY", key or "")
    with serve_mock_endpoint(lambda _: "Name") as (url, requests):
        run_summarize(url, endpoint_options='{"temperature": null, "seed": 1}')
    assert [request["headers"].get("authorization") for request in requests] == [expected] * 4
    assert "foreign" not in json.dumps(requests)
    assert all(request["seed"] == 1 and "temperature" not in request for request in requests)


def test_an_invalid_key_is_reported_without_its_value(run_summarize, monkeypatch):
    monkeypatch.setenv("VOCAB_RAY_ENDPOINT_KEY", "first\nsecond")
    with (
        serve_mock_endpoint(lambda _: "Name") as (url, requests),
        pytest.raises(VocabRayError, match="control") as error,
    ):
        run_summarize(url)
    assert not requests
    assert "second" not in str(error.value)


@pytest.mark.parametrize("status", [302, 307, 308])
def test_a_redirect_is_not_followed(run_summarize, status):
    with (
        serve_mock_endpoint(lambda _: "Name") as (target_url, forwarded),
        serve_mock_endpoint(lambda _: status, {"Location": f"{target_url}/chat/completions"}) as (url, _),
        pytest.raises(VocabRayError, match=f"{status}, a redirect"),
    ):
        run_summarize(url)
    assert not forwarded


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (401, "401; set VOCAB_RAY_ENDPOINT_KEY"),
        (402, "402; add credit"),
        (403, "4 × HTTP 403.*check the key"),
        (429, "429; its rate limit"),
        ("", "4 × empty reply"),
        ({"text": None, "finish_reason": "length"}, "4 × token limit reached"),
    ],
)
def test_a_run_without_any_result_is_an_error(run_summarize, pairs, tmp_path, reply, message):
    with serve_mock_endpoint(lambda _: reply) as (url, _), pytest.raises(VocabRayError, match=message) as error:
        run_summarize(url)
    assert pairs[0]["source"] not in str(error.value)
    assert not (tmp_path / "out.jsonl").exists()


@pytest.mark.parametrize(
    "reply",
    [503, *({"text": "Partial", "finish_reason": reason} for reason in ("abort", "error", None))],
    ids=str,
)
def test_only_a_failed_request_is_retried(run_summarize, pairs, tmp_path, reply):
    with serve_mock_endpoint(make_responder(pairs, replies := {0: reply})) as (url, requests):
        with pytest.raises(VocabRayError, match="failed on 1 requests"):
            run_summarize(url)
        del replies[0], requests[:]
        assert run_summarize(url)["summaries"] == 4
    assert len(requests) == 1
    assert "Partial" not in (tmp_path / "out.jsonl").read_text()


def test_a_reasoning_model_gets_a_higher_token_limit(run_summarize):
    def respond(_):
        return "Name" if requests[-1]["max_completion_tokens"] > 2000 else {"text": None, "finish_reason": "length"}

    with serve_mock_endpoint(respond) as (url, requests):
        assert run_summarize(url, batch_size=1)["finish"] == {"stop": 4}
    assert len(requests) == 5


@pytest.mark.parametrize("reply", [400, 403, None, "", {"text": "Part", "finish_reason": "length"}], ids=str)
def test_a_document_without_a_summary_is_excluded_for_every_system(run_summarize, pairs, write_table, tmp_path, reply):
    with serve_mock_endpoint(make_responder(pairs, replies := {0: reply})) as (url, requests):
        assert "1 documents got no summary" in formatting.format_summarize_result(
            run_summarize(url, max_characters=200)
        )
        other = write_table(
            [pair | {"prediction": pair["summary"] * (pair != pairs[0])} for pair in pairs[:4]], "b.jsonl"
        )
        systems = vocab_ray.score([tmp_path / "out.jsonl", other], metrics="rouge_l")["systems"]
        counts = [
            [system[key] for key in ("rouge_l", "summaries", "excluded", "unanswered")] for system in systems.values()
        ]
        assert counts == [[100, 3, 1, 1], [100, 3, 1, 0]]

        journal_directory = tmp_path / "out.jsonl.unfinished"
        modes = {path.stat().st_mode & 0o077 for path in (journal_directory, *journal_directory.glob("*.jsonl"))}
        assert modes == {0}
        (tmp_path / "out.jsonl").unlink()
        del replies[0], requests[:]
        assert run_summarize(url, max_characters=200)["finish"] == {"stop": 4}
    assert len(requests) == 1
    assert not journal_directory.exists()


def test_a_rate_limited_judge_keeps_its_ratings_for_the_retry(pairs, write_table, cache_directory):
    table = write_table([pair | {"prediction": "a"} for pair in pairs[:4]])
    with serve_mock_endpoint(make_responder(pairs, replies := {0: "4", 1: "4", 2: "4", 3: 429})) as (url, requests):
        with pytest.raises(VocabRayError, match="429"):
            vocab_ray.judge("judge", table, endpoint=url, batch_size=1)
        replies[3], requests[:] = "2", []
        result = vocab_ray.judge("judge", table, endpoint=url)
    assert (result["rated"], result["coherence"], len(requests)) == (12, 3.5, 3)
    assert not list(cache_directory.iterdir())


def test_a_short_rate_limit_is_waited_out(pairs, write_table):
    attempts = Counter()

    def respond(prompt):
        attempts[prompt] += 1
        return 429 if attempts[prompt] <= 6 else "3"

    with serve_mock_endpoint(respond) as (url, _):
        assert vocab_ray.judge("judge", write_table([pairs[0] | {"prediction": "a"}]), endpoint=url)["rated"] == 3


def test_the_judges_means_cover_the_same_documents(pairs, write_table):
    tables = [
        write_table([pair | {"prediction": name} for pair in pairs[:3]], f"{name}.jsonl") for name in ("ONE", "TWO")
    ]

    def respond(prompt):
        return (400 if "TWO" in prompt else "1") if pairs[0]["source"] in prompt else "5"

    with serve_mock_endpoint(respond) as (url, _):
        systems = vocab_ray.judge("judge", tables, endpoint=url)["systems"]
    assert [(system["faithfulness"], system["rated"]) for system in systems.values()] == [(5, 6), (5, 6)]
