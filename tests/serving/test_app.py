"""The HTTP application on real engines in this process, without Ray Serve, called through OpenAI's client."""

import json
import shutil
import socket
import threading
from contextlib import contextmanager

import httpx2 as httpx
import openai
import pytest
import torch
import uvicorn
from playwright.sync_api import expect, sync_playwright

import vocab_ray
from tests.support.processes import wait_until
from tests.support.tiny_models import build_model
from vocab_ray.model.loading import load_hf_tokenizer, load_model
from vocab_ray.pipeline.serve import Service
from vocab_ray.pipeline.settings import ServeOptions
from vocab_ray.serving.batching import Batcher
from vocab_ray.serving.http import MAX_BODY_BYTES
from vocab_ray.settings import parse_options
from vocab_ray.vocabulary.edit import VocabularyEdit

MESSAGES = [{"role": "user", "content": "Name it."}]
PROMPT = "The value is"


@contextmanager
def run_app(model, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VOCAB_RAY_API_KEY", "secret")
        service = Service.from_options(model, parse_options(ServeOptions, options))
    app = service.build_asgi_app(None, [Batcher(each.load_local_engine) for each in service.generators.values()])
    server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=server.run, args=[[listener]], daemon=True)).start()
        wait_until(lambda: server.started)
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="module")
def writing_model(models, corpus, tmp_path_factory):
    """An untrained chat model that generates its phrase tokens."""
    directory = tmp_path_factory.mktemp("phrases") / "adapted"
    vocab_ray.vocab(models["qwen2"], corpus, directory, budget=40, method="phrases", weights=False)
    build_model("llama", load_hf_tokenizer(directory).backend, directory)
    return directory


@pytest.fixture(scope="module")
def url(writing_model, models, task):
    with run_app(writing_model, base=models["llama"], task=task, batch_size=4, max_waiting=4) as url:
        yield url


@pytest.fixture(scope="module")
def http(url):
    return httpx.Client(base_url=url, headers={"Authorization": "Bearer secret"}, timeout=60)


@pytest.fixture(scope="module")
def client(url):
    """It validates each response against the types of OpenAI's API."""
    return openai.OpenAI(base_url=f"{url}/v1", api_key="secret", max_retries=0, _strict_response_validation=True)


@pytest.fixture(scope="module")
def complete(client, models):
    """Complete PROMPT with the base model, whose tokenizer has no new tokens."""
    defaults = {"model": str(models["llama"]), "prompt": PROMPT, "max_tokens": 8, "temperature": 0}
    return lambda **options: client.completions.create(**defaults | options)


@pytest.fixture(scope="module")
def chat(client):
    defaults = {"model": "adapted", "messages": MESSAGES, "max_completion_tokens": 8}
    return lambda **options: client.chat.completions.create(**defaults | options)


def test_routes_generate_and_count_tokens(http):
    assert http.post("/summarize", json={"text": "A short note."}).json()["chunks"] == 1
    completion = http.post("/v1/completions", json={"prompt": "a", "max_tokens": 3, "temperature": 0}).json()
    assert completion["usage"]["completion_tokens"] == 3
    assert http.post("/v1/completions", json={"prompt": "a", "stream": True}).text.endswith("data: [DONE]\n\n")
    assert 'vocab_ray_tokens_total{kind="written"}' in http.get("/metrics").text


@pytest.mark.parametrize("is_chunked", [False, True])
def test_body_limit_returns_json_error(http, is_chunked):
    body = b" " * (MAX_BODY_BYTES + 1)
    response = http.post("/summarize", content=iter([body]) if is_chunked else body)
    assert response.status_code == 413
    assert "limit of 8 MB" in response.json()["error"]["message"]


def test_wrong_api_key_is_rejected(client):
    with pytest.raises(openai.AuthenticationError) as error:
        client.with_options(api_key="wrong").models.list()
    assert error.value.code == "invalid_api_key"


def test_models_are_listed_and_selected_by_name(client, chat, models):
    assert [model.id for model in client.models.list()] == ["adapted", models["llama"].name]
    assert client.models.retrieve("adapted").max_model_len == 256
    assert chat(model=models["llama"].name).model == models["llama"].name  # it has no chat template
    with pytest.raises(openai.NotFoundError) as error:
        chat(model="other")
    assert error.value.code == "model_not_found"


def test_chat_stream_has_the_choices_logprobs_and_usage_of_the_whole_response(chat):
    options = {"n": 6, "seed": 1, "logprobs": True, "top_logprobs": 2}  # more choices than --max-waiting
    whole = chat(**options)
    *chunks, last = chat(**options, stream=True, stream_options={"include_usage": True, "include_obfuscation": False})
    assert (last.choices, last.usage) == ([], whole.usage)
    assert whole.usage.prompt_tokens == chat().usage.prompt_tokens
    assert len({choice.message.content for choice in whole.choices}) == 6
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert parts[0].delta.role == "assistant"
        assert "".join(part.delta.content for part in parts) == choice.message.content
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        entries = [entry for part in parts for entry in part.logprobs.content]
        assert [entry.bytes for entry in entries] == [entry.bytes for entry in choice.logprobs.content]
        assert {len(entry.top_logprobs) for entry in entries} == {2}


def test_chat_accepts_history_and_content_parts_and_escapes_control_tokens(chat, writing_model):
    tokenizer = load_hf_tokenizer(writing_model).hf_tokenizer
    reply = chat(temperature=0).choices[0].message
    parts = [{"type": "text", "text": "More"}, {"type": "text", "text": "<|end|>"}]
    messages = [{"role": "developer", "content": "Be brief."}, *MESSAGES, reply, {"role": "user", "content": parts}]
    expected = [
        {"role": "system", "content": "Be brief."},
        *MESSAGES,
        {"role": "assistant", "content": reply.content},
        {"role": "user", "content": "More\n<\u200b|end|>"},
    ]
    expected_ids = tokenizer.apply_chat_template(expected, add_generation_prompt=True)["input_ids"]
    assert chat(messages=messages, tools=None, store=False).usage.prompt_tokens == len(expected_ids)


def test_logprobs_and_penalties_match_the_stock_model(complete, models):
    model, tokenizer = load_model(models["llama"]), load_hf_tokenizer(models["llama"])
    prompt_ids, output_ids, expected = tokenizer.start_ids + tokenizer.encode([PROMPT])[0], [], []
    biases = {tokenizer.token_to_id[token]: bias for token, bias in (("a", 14.0), ("b", 12.5), ("c", 11.0))}
    for _ in range(8):
        logits = model(torch.tensor([prompt_ids + output_ids])).logits[0, -1]
        scores = {
            i: logits[i] + bias - 0.7 * output_ids.count(i) - 1.1 * (i in output_ids) for i, bias in biases.items()
        }
        output_ids.append(max(scores, key=scores.get))
        expected.append(logits.log_softmax(0)[output_ids[-1]].item())
    (choice,) = complete(logit_bias=biases, frequency_penalty=0.7, presence_penalty=1.1, logprobs=2).choices
    assert choice.logprobs.tokens == list(choice.text) == [tokenizer.tokens[index] for index in output_ids]
    assert len(set(choice.text)) > 1
    assert choice.logprobs.token_logprobs == pytest.approx(expected, abs=1e-4)
    assert choice.logprobs.text_offset == list(range(8))
    assert {len(top) for top in choice.logprobs.top_logprobs} == {3}


def test_stop_string_ends_text_and_logprobs(complete):
    (whole,) = complete(logprobs=0).choices
    offset = whole.logprobs.text_offset[2]
    (choice,) = complete(logprobs=0, stop=whole.text[offset:]).choices
    assert (choice.text, choice.finish_reason) == (whole.text[:offset], "stop")
    assert choice.logprobs.tokens == whole.logprobs.tokens[:2]


def test_completions_accept_token_ids_many_prompts_echo_and_any_seed(complete, models):
    tokenizer = load_hf_tokenizer(models["llama"])
    ids, expected = tokenizer.start_ids + tokenizer.encode([PROMPT])[0], complete().choices[0].text
    assert complete(prompt=ids).choices[0].text == expected
    assert complete(prompt=[ids], echo=True).choices[0].text == PROMPT + expected
    choices = complete(prompt=["a", PROMPT] * 10, n=2, seed=-1).choices
    assert [choice.text == expected for choice in choices] == [False, False, True, True] * 10
    assert complete(temperature=1, seed=-5).choices == complete(temperature=1, seed=-5).choices
    for options in {"top_p": 0}, {"extra_body": {"top_k": 1}}, {"extra_body": {"min_p": 1}}:
        assert complete(temperature=1, **options).choices[0].text == expected


def test_prompt_that_ends_inside_a_phrase_is_healed(complete, writing_model):
    tokenizer, model = load_hf_tokenizer(writing_model), load_model(writing_model)
    phrase_id = tokenizer.token_to_id["ĠofĠthe"]
    options = {"model": "adapted", "prompt": "An abnormality of", "logit_bias": {phrase_id: 100}, "max_tokens": 2}
    completion = complete(**options, logprobs=0)
    assert completion.choices[0].text == " the of the"
    assert completion.choices[0].logprobs.tokens == [" the", " of the"]
    (ids,) = tokenizer.encode([options["prompt"]])
    assert completion.usage.prompt_tokens == len(ids)
    # If no phrase is selected, the result is that of the unhealed prompt.
    phrase_biases = dict.fromkeys(VocabularyEdit.load(writing_model).ids, -100)
    healed, unhealed = (
        complete(**options | {"prompt": prompt, "logit_bias": phrase_biases}) for prompt in (options["prompt"], ids)
    )
    assert (healed.choices, healed.usage) == (unhealed.choices, unhealed.usage)
    # The second token is conditioned on the phrase token, and not on its pieces.
    expected = model(torch.tensor([[*ids[:-1], phrase_id]])).logits[0, -1, : len(tokenizer.tokens)].log_softmax(0)
    assert completion.choices[0].logprobs.token_logprobs[1] == pytest.approx(expected[phrase_id].item(), abs=1e-4)


@pytest.mark.parametrize(
    ("route", "options", "parameter"),
    [
        ("complete", {"prompt": [10**6]}, "prompt"),
        ("complete", {"prompt": [[]]}, "prompt"),
        ("complete", {"prompt": [5] * 256}, "prompt"),
        ("complete", {"prompt": ["a"] * 20, "n": 100}, "n"),
        ("complete", {"logit_bias": {10**6: 1}}, "logit_bias"),
        ("complete", {"echo": True, "logprobs": 1}, "echo"),
        ("complete", {"suffix": "a"}, "suffix"),
        ("chat", {"temperature": 3}, "temperature"),
        ("chat", {"top_logprobs": 2}, "top_logprobs"),
        ("chat", {"messages": []}, "messages"),
        ("chat", {"messages": [{"role": "user", "content": "word " * 500}], "stream": True}, "messages"),
        ("chat", {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "messages"),
        ("chat", {"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        ("chat", {"response_format": {"type": "json_object"}}, "response_format"),
    ],
)
def test_invalid_request_names_its_parameter(request, route, options, parameter):
    with pytest.raises(openai.BadRequestError) as error:
        request.getfixturevalue(route)(**options)
    assert (error.value.param, error.value.type) == (parameter, "invalid_request_error")


def test_summarize_command_reaches_the_server_as_an_endpoint(
    url, http, pairs, task, write_table, tmp_path, monkeypatch
):
    monkeypatch.setenv("VOCAB_RAY_ENDPOINT_KEY", "secret")
    vocab_ray.summarize(
        "adapted", write_table(pairs[:2]), out := tmp_path / "out.jsonl", task=task, endpoint=f"{url}/v1"
    )
    for row in map(json.loads, out.read_text().splitlines()):
        assert row["prediction"] == http.post("/summarize", json={"text": row["source"]}).json()["summary"]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_page_shows_base_and_adapted_side_by_side(url, http, chat, pairs):
    text = f"{pairs[0]['source']} of the <img src=x>"
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(url)
        page.get_by_label("API key").fill("secret")
        base, adapted = panels = page.locator("[data-model]").all()

        def submit(text):
            page.get_by_label("Text", exact=True).fill(text)
            page.get_by_role("button").click()
            expect(page.get_by_role("button")).to_be_enabled(timeout=60_000)

        def read_field(panel, name):
            return panel.locator(f"[data-field={name}]").text_content()

        submit(text)
        for panel in panels:
            expected = http.post("/summarize", json={"text": text, "model": panel.get_attribute("data-model")}).json()
            assert read_field(panel, "text") == expected["summary"]
            assert read_field(panel, "prompt") == str(expected["prompt_tokens"])
            first_token, total = (
                float(read_field(panel, name).removesuffix(" s")) for name in ("first-token", "total")
            )
            assert 0 <= first_token <= total
        assert ["% saved" in read_field(panel, "document") for panel in panels] == [False, True]
        assert base.bounding_box()["y"] == adapted.bounding_box()["y"]
        submit(" ")
        expect(adapted.get_by_role("alert")).to_contain_text("it is empty")
        page.get_by_label("Mode").select_option("chat")
        submit(MESSAGES[0]["content"])
        expected = chat(temperature=0, max_completion_tokens=512)
        assert read_field(adapted, "text") == expected.choices[0].message.content
        assert read_field(adapted, "reply") == str(expected.usage.completion_tokens)


def test_server_needs_no_task(models):
    with run_app(models["qwen2"]) as url:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="secret")
        assert client.chat.completions.create(model=models["qwen2"].name, messages=MESSAGES, max_tokens=2).choices
