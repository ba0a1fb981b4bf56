"""Generation with a real vLLM engine. `make test-vllm` runs this without a GPU."""

import json
import shutil
from contextlib import closing
from urllib.request import urlopen

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, pipeline

import vocab_ray
from tests.support.processes import COMMAND, find_free_port, run_background_process, wait_until
from vocab_ray import VocabRayError
from vocab_ray.generation.decoding import DecodingRequest, decode_with_backend
from vocab_ray.generation.engines.interface import EncodedPrompt, GenerationRequest, SamplingOptions, complete_requests
from vocab_ray.generation.engines.vllm_backend import VllmBackend, get_vllm_device
from vocab_ray.generation.generator import GeneratorSpec
from vocab_ray.generation.prompt_encoder import PromptEncoder
from vocab_ray.generation.settings import EngineSettings
from vocab_ray.storage.model_files import find_model
from vocab_ray.vocabulary.edit import VocabularyEdit

pytestmark = pytest.mark.skipif(not get_vllm_device(), reason="needs a vLLM that can run here; see `make test-vllm`")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# High-confidence answers, so that rounding cannot make the engines diverge.
REQUESTS = {
    "stop": GenerationRequest("a b c d e f g h", 100, stop=(" n",)),
    "limit": GenerationRequest("1, 2, 3, 4, 5, 6,", 12),
    "chat": GenerationRequest([{"role": "user", "content": "What is the capital of France?"}], 200),
    "choice": GenerationRequest("1 2 3 1 2 3 1 2 3 1 ", choices=("2", "5")),
    "context": GenerationRequest("word " * 300),
    "logprobs": GenerationRequest("a b c d e f g h", sampling=SamplingOptions(3, logprobs=2)),
    "penalty": GenerationRequest("a", sampling=SamplingOptions(3, logit_bias={500: 100, 501: 50}, frequency_penalty=2)),
    "healed": GenerationRequest(EncodedPrompt([81, 278, 265], [287, 297]), sampling=SamplingOptions(3)),
}


def assert_request_that_vllm_drops_fails(engine):
    """The engine core rejects a request without parameters, and finishes it with `error` and no token."""
    import msgspec  # a dependency of vLLM

    core = engine._backend._engine.engine_core
    add_request = core.add_request
    core.add_request = lambda request: add_request(msgspec.structs.replace(request, sampling_params=None))
    ((_, output),) = complete_requests(engine, [("dropped", REQUESTS["limit"])])
    assert output.finish == "failed"


def test_vllm_is_the_default_engine_and_matches_transformers():
    results, logprobs = {}, {}
    for engine_name in (None, "transformers"):
        with closing(
            GeneratorSpec.from_model(MODEL, EngineSettings(engine=engine_name, context=256, batch_size=2)).open_engine()
        ) as engine:
            assert isinstance(engine._backend, VllmBackend) == (engine_name is None)
            outputs = dict(complete_requests(engine, REQUESTS.items()))
            results[engine_name] = {key: (output.text, output.finish, output.tokens) for key, output in outputs.items()}
            logprobs[engine_name] = [entry.logprob for entry in outputs["logprobs"].logprobs]
            assert [len(entry.alternatives) for entry in outputs["logprobs"].logprobs] == [2] * 3
            encoder = PromptEncoder(find_model(MODEL, with_weights=False))
            requests = [DecodingRequest(encoder.encode("a b c d e f g h"), max_tokens=count) for count in (1, 3, 2)]
            replies = decode_with_backend(engine._backend, encoder, requests, capacity=2)  # as distillation does
            assert [reply.text for reply in replies] == [" i", " i j k", " i j"]
            if engine_name is None:
                assert_request_that_vllm_drops_fails(engine)
    assert logprobs[None] == pytest.approx(logprobs["transformers"], abs=0.05)
    assert results[None] == results["transformers"]
    assert results[None]["stop"][0] == " i j k l m"
    assert "Paris" in results[None]["chat"][0]


# Second, so that xdist gives this longest test a worker of its own.
def test_serve_with_vllm_matches_transformers_on_new_tokens(corpus, tmp_path):
    model, port, prompt = tmp_path / "run" / "model", find_free_port(), "Abnormality of the eye: 1, 2, 3, 4, 5, 6,"
    options = {"train_tokens": 0, "eval_tokens": 100, "budget": 50, "method": "phrases", "new_tokens": "read"}
    vocab_ray.adapt("HuggingFaceTB/SmolLM2-135M", corpus, model.parent, general_corpus=corpus, **options)
    stock = pipeline("text-generation", str(model))
    ids = stock.tokenizer(prompt)["input_ids"]
    assert set(ids) & set(VocabularyEdit.load(model).ids)
    command = [*COMMAND, "serve", f"--model={model}", f"--port={port}", "--engine=vllm", "--context=64", "--task=chq"]
    with run_background_process([*command, "--batch-size=2"], log := tmp_path / "log") as process:
        wait_until(lambda: "Serving" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        body = json.dumps({"prompt": prompt, "max_tokens": 6, "temperature": 0}).encode()
        answer = json.load(urlopen(f"http://127.0.0.1:{port}/v1/completions", body))
        body = json.dumps(
            {"prompt": "Abnormality of the eye. " * 4 + "Ab", "max_tokens": 12, "temperature": 0}
        ).encode()
        repetition = json.load(urlopen(f"http://127.0.0.1:{port}/v1/completions", body))
        request = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3, "n": 2, "seed": 1, "top_k": 5}
        body = json.dumps(request | {"logprobs": True, "top_logprobs": 2}).encode()
        chat = json.load(urlopen(f"http://127.0.0.1:{port}/v1/chat/completions", body))
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionResponse
    from vllm.entrypoints.openai.completion.protocol import CompletionResponse

    assert CompletionResponse.model_validate(answer).usage.completion_tokens == 6
    assert len(ChatCompletionResponse.model_validate(chat).choices[1].logprobs.content[0].top_logprobs) == 2
    # A generated new token would count once in `usage`, and as two or more label tokens.
    label_tokenizer = AutoTokenizer.from_pretrained(model, subfolder="labels")
    label_ids = label_tokenizer.encode(repetition["choices"][0]["text"])
    assert 0 < len(label_ids) <= repetition["usage"]["completion_tokens"]
    assert not stock.model.config.tie_word_embeddings
    assert answer["usage"]["prompt_tokens"] == len(ids)
    assert (
        prompt + answer["choices"][0]["text"] == stock(prompt, max_new_tokens=6, do_sample=False)[0]["generated_text"]
    )


def test_startup_error_names_the_cause_from_the_engine_process(models, tmp_path):
    directory = shutil.copytree(models["llama"], tmp_path / "model")
    weights = load_file(path := directory / "model.safetensors")
    save_file({name.replace("model.norm", "model.unknown_layer"): weights[name].clone() for name in weights}, path)
    with pytest.raises(VocabRayError, match=r"vLLM cannot start: .*unknown_layer"):
        GeneratorSpec.from_model(directory, EngineSettings(engine="vllm")).open_engine()
