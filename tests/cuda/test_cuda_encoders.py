"""Encoders' attention, embedding models and rerankers in the real Triton kernels."""

import numpy as np
import pytest
from support import tiny
from support.breadth import by_default
from support.embedders import EMBEDDERS, QUERY, RERANKERS, SPECIMENS, TEXTS, expected
from support.encoder_attention import ENCODER_CASES, run_texts

from treadle import LLM

pytest.importorskip("triton")


@pytest.mark.parametrize("case", by_default(list(ENCODER_CASES), list(ENCODER_CASES)[2]))
def test_attention_matches_the_reference(case):
    graph, lengths = ENCODER_CASES[case], [1, 70, 7, 2]
    actual = run_texts(graph, lengths, "cuda")
    assert tiny.error(actual, run_texts(graph, lengths, "reference")) < 0.01


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", EMBEDDERS + RERANKERS)
def test_each_family_agrees_with_sentence_transformers(name):
    with LLM(SPECIMENS / name, device="cuda", chunk_size=256) as llm:
        texts = TEXTS[:2]
        actual = llm.embed(texts) if name in EMBEDDERS else llm.rerank(QUERY, texts)
    np.testing.assert_allclose(actual, expected(name)["plain"][:2], atol=5e-3)
