"""SmolVLM with its real weights, against transformers."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from support.photos import said
from transformers import AutoModelForImageTextToText, AutoProcessor

from treadle import LLM
from treadle.text.placeholders import Placeholder

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"


def divergences(image, question, most_tokens):
    """transformers' reply, and the KL divergence of treadle from it at each token of that."""
    messages, processor = [said(image, question)], AutoProcessor.from_pretrained(NAME)
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=text, images=[image], return_tensors="pt")
    theirs = AutoModelForImageTextToText.from_pretrained(NAME, dtype=torch.float32).generate(
        **inputs, max_new_tokens=most_tokens, output_logits=True, return_dict_in_generate=True
    )
    reply = theirs.sequences[0, -len(theirs.logits) :].tolist()
    with LLM(NAME, device="cpu") as llm:
        session = llm.session().feed(llm.tokenizer.encode_chat(messages))
        ids = [t.image.token_id if isinstance(t, Placeholder) else t for t in session.tokens]
        assert ids == inputs.input_ids[0].tolist()
        ours = [session.logits, *(session.feed([token]).logits for token in reply[:-1])]
    p, q = (
        x.double().log_softmax(-1) for x in (torch.cat(theirs.logits), torch.tensor(np.array(ours)))
    )
    return processor.decode(reply), (p.exp() * (p - q)).sum(-1)


@pytest.mark.exhaustive
def test_it_reads_a_banner_with_the_tokens_and_probabilities_of_transformers():
    banner = Image.new("RGB", (640, 120), "navy")
    ImageDraw.Draw(banner).text((30, 20), "Open today", "yellow", font_size=70)
    reply, kl = divergences(banner, "What does it say?", 12)
    assert "open today" in reply.lower() and kl.max() < 1e-3
