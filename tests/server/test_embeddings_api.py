"""/v1/embeddings and /v1/rerank, on a server that also hosts a chat model."""

from contextlib import closing

import numpy as np
import openai
import pytest
from support.embedders import QUERY, SPECIMENS, TEXTS, expected

EMBED, RERANK, FITTING = "/v1/embeddings", "/v1/rerank", TEXTS[:-1]


@pytest.fixture(scope="module")
def host(serving):
    with serving("-m", SPECIMENS / "bert", "-m", SPECIMENS / "bert-reranker") as server:
        yield server
        assert "Traceback" not in server.log


@pytest.mark.parametrize("encoding", [openai.omit, "float"])  # the client asks for base64 itself
def test_openais_client_gets_embeddings(host, encoding):
    before = host.metric("tokens_total", kind="prompt")
    reply = host.client.embeddings.create(model="bert", input=FITTING, encoding_format=encoding)
    assert (reply.model, [each.index for each in reply.data]) == ("bert", list(range(5)))
    vectors = [each.embedding for each in reply.data]
    np.testing.assert_allclose(vectors, expected("bert")["plain"][:-1], atol=1e-3)
    tokens = host.metric("tokens_total", kind="prompt") - before
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == tokens > 40
    host.wait_until(lambda: f"model=bert prompt={tokens:.0f}" in host.log)


def test_a_string_ids_dimensions_prompts_and_truncation(host):
    def embed(given, **fields):
        reply = host.client.embeddings.create(model="bert", input=given, extra_body=fields)
        return np.array([each.embedding for each in reply.data])

    [short] = embed(TEXTS[0], dimensions=4)
    whole = expected("bert")["plain"][0, :4]
    np.testing.assert_allclose(short, whole / np.linalg.norm(whole), atol=3e-3)
    np.testing.assert_array_equal(embed([5, 6, 7]), embed([[9], [5, 6, 7]])[1:])
    ids = host.ask("/tokenize", {"model": "bert", "prompt": TEXTS[0]}).json["tokens"]
    np.testing.assert_array_equal(embed(ids), embed(TEXTS[0]))
    np.testing.assert_array_equal(embed("warp", prompt="the "), embed("the warp"))
    for cutting in {"truncate": True}, {"truncate_prompt_tokens": -1}:
        asked = embed(TEXTS, prompt_name="query", **cutting)
        np.testing.assert_allclose(asked, expected("bert")["query"], atol=1e-3)


def test_rerank_gives_the_best_first(host):
    scores = expected("bert-reranker")["plain"][:-1]
    documents = [{"text": FITTING[0]}, *FITTING[1:]]
    reply = host.ask(RERANK, {"query": QUERY, "documents": documents}).json
    assert reply["model"] == "bert-reranker"  # the first that can rerank
    by_index = {each["index"]: each["relevance_score"] for each in reply["results"]}
    assert list(by_index.values()) == sorted(by_index.values(), reverse=True)
    np.testing.assert_allclose([by_index[index] for index in range(5)], scores, atol=1e-3)

    fields = {"query": QUERY, "documents": FITTING, "top_n": 2, "return_documents": True}
    best = host.ask("/rerank", fields).json["results"]
    assert [each["document"]["text"] for each in best] == [FITTING[n] for n in list(by_index)[:2]]


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        (EMBED, {"input": TEXTS}, "text 5 is too long"),
        (EMBED, {"input": []}, "send from 1 to 2048"),
        (EMBED, {"input": ["a"] * 2049}, "send from 1 to 2048"),
        (EMBED, {"input": ["a", 1]}, "input.1: Input should be a valid string"),
        (EMBED, {"input": ["a", "b", None]}, "input.2: Input should be a valid string"),
        (EMBED, {"input": [1, "2"]}, "input.1: Input should be a valid integer"),
        (EMBED, {"input": [[1], "a"]}, "input.1: Input should be a valid array"),
        (EMBED, {"input": [[1], [2, True]]}, "input.1.1: Input should be a valid integer"),
        (EMBED, {"input": 3}, "input: this is no text"),
        (EMBED, {"input": [{"text": "a"}]}, "input: this is no text"),
        (EMBED, {"input": [-1]}, "not a token id"),
        (EMBED, {"input": "a", "dimensions": 0}, "dimensions"),
        (EMBED, {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        (EMBED, {"input": "a", "model": "tiny"}, "tiny is a generative model, so it cannot embed"),
        (RERANK, {"query": "a", "documents": TEXTS}, "document 5"),
        (RERANK, {"query": "a", "documents": ["b"], "model": "bert"}, "bert is an embedding model"),
        (RERANK, {"documents": ["b"]}, "query"),
        ("/v1/responses/input_tokens", {"input": "a", "model": "bert"}, "cannot chat or generate"),
        ("/v1/completions", {"prompt": "a", "model": "bert"}, "cannot chat or generate"),
        ("/v1/responses", {"input": "a", "model": "bert-reranker"}, "cannot chat or generate"),
    ],
)
def test_refusals(host, path, body, words):
    reply = host.ask(path, body)
    assert reply.status == 400
    assert words in reply.json["error"]["message"]


def test_models_say_what_they_are_for(host):
    tasks = {each.id: each.task for each in host.client.models.list()}
    assert tasks == {"tiny": "generate", "bert": "embed", "bert-reranker": "rerank"}


def test_a_client_that_leaves_stops_its_work(host):
    with closing(host.send(EMBED, {"input": [[7] * 160] * 2048})):
        pass
    host.wait_until(lambda: f"{EMBED} 499" in host.log)
    host.wait_for_sequences(running=0)
    assert host.ask(EMBED, {"input": "a"}).status == 200
