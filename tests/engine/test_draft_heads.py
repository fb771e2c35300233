"""Draft heads. A wrongly wired one changes no output, so their logits are judged as they draft."""

import re
import shutil
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import packed
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from support import heads, tiny
from support.breadth import by_default
from support.families import GGUF_SPECIMENS, model_of
from support.heads import DEPTH, GREEDY, HEAD_SPECIMENS, PROMPT, WRONG, forced_chains

from treadle import LLM, Sampling, TreadleError
from treadle.backends import Resources, ScheduledChunk, backend_for
from treadle.engine.speculative.speculation import Speculation
from treadle.graph import draft_head, ops
from treadle.graph.passes import optimize_all
from treadle.load import draft_head as loading
from treadle.load.plan import LoadPlan
from treadle.options import LoadOptions
from treadle.weights.stored import FirstRows

HYBRID = "qwen3_5_text"
TOLERANCES = {"reference": 1e-4, "cpu": 0.01, "cuda": 0.02}
small = partial(LLM, length=128, max_batch=12, threads=1)


@pytest.fixture
def unquantized(monkeypatch):
    monkeypatch.setattr(loading, "quantized_model", lambda network, *_, **__: network)


@pytest.fixture
def hybrid(tmp_path):
    return heads.with_mtp(HYBRID, tmp_path / "hybrid")


def status(model, **options):
    return LoadPlan(model, LoadOptions(device="cpu", **options)).head_status


def allow_shortlists(monkeypatch, size):
    monkeypatch.setattr(draft_head, "_LEAST_SHORTLIST", size)
    monkeypatch.setattr(draft_head, "_SHORTLIST_GRAIN", size)


def following(reply):
    """Drafts of which none, one, two or all three are right, by turns."""

    def choose(chain):
        done = len(chain.context) - len(PROMPT)
        right = reply[done + len(chain.tokens)]
        return right if len(chain.tokens) < (done + 1) % (DEPTH + 1) else (right + 1) % 203

    return choose


def check_chains(model, judge, device, max_tokens=12, **options):
    """Judge every step of the head in a reply, after a prompt that runs in several chunks."""
    with small(model, device=device, chunk_size=24, draft=None) as llm:
        reply = llm.generate(PROMPT, GREEDY, max_tokens=max_tokens).tokens
    with small(model, device=device, chunk_size=24, **options) as llm:
        chains = forced_chains(llm, following(reply))
        result = llm.generate(PROMPT, GREEDY, max_tokens=max_tokens)
    assert result.tokens == reply and result.accepted_drafts and len(chains) > 1
    errors = [tiny.errors(np.array(c.logits), judge(c.context, c.tokens[:-1])) for c in chains]
    # Models this narrow magnify the rounding of the fast back ends in a few rows.
    assert np.shape(errors)[1] == DEPTH and np.median(errors) < TOLERANCES[device]
    # A random head multiplies its input's error about five times with each draft.
    assert np.max(errors) < 10 * TOLERANCES[device]


@pytest.mark.parametrize(
    ("name", "source", "device"),
    by_default(
        [
            *((name, source, "reference") for name in heads.MTP for source in ("folder", "gguf")),
            *((HYBRID, source, "reference") for source in ("whole gguf", "mixed", "file beside")),
            *((name, "folder", "cpu") for name in (HYBRID, "deepseek_v3")),
            (HYBRID, "folder", "cuda"),
        ],
        ("glm4_moe", "gguf", "reference"),
        ("deepseek_v3", "folder", "reference"),
        (HYBRID, "whole gguf", "reference"),
    ),
)
def test_mtp_gives_the_logits_of_transformers(tmp_path, unquantized, name, source, device):
    folder, options = heads.with_mtp(name, tmp_path / "inside"), {}
    judge = heads.mtp_judge(folder)
    if source == "gguf":
        model = shutil.copy(GGUF_SPECIMENS / name / "m.gguf", tmp_path)
        shutil.copy(HEAD_SPECIMENS / name / "mtp-m.gguf", tmp_path)
    elif source == "whole gguf":
        model = HEAD_SPECIMENS / name / "whole.gguf"
    elif source == "mixed":  # the two formats store their norms differently
        model, options = GGUF_SPECIMENS / name, {"draft": HEAD_SPECIMENS / name / "mtp-m.gguf"}
    elif source == "file beside":
        model = shutil.copytree(GGUF_SPECIMENS / name, tmp_path / "beside")
        shutil.copy(HEAD_SPECIMENS / name / "mtp.safetensors", model)
    else:
        model = folder
    check_chains(model, judge, device, 8 if device == "cuda" else 12, **options)


@pytest.mark.parametrize(
    ("name", "file", "device"),
    by_default(
        [
            *(
                (name, file, "reference")
                for name in heads.ASSISTANTS
                for file in ("", "mtp-m.gguf")
            ),
            *((heads.ASSISTANTS[1], "", device) for device in ("cpu", "cuda")),
        ],
        (heads.ASSISTANTS[0], "mtp-m.gguf", "reference"),
        (heads.ASSISTANTS[1], "", "reference"),
    ),
)
def test_gemmas_assistant_gives_the_logits_of_transformers(unquantized, name, file, device):
    model, judge = GGUF_SPECIMENS / name, heads.assistant_judge(name)
    # In 30 tokens, the window leaves the first page.
    check_chains(
        model, judge, device, 8 if device == "cuda" else 30, draft=HEAD_SPECIMENS / name / file
    )


@pytest.mark.parametrize(
    ("name", "file"), [(name, file) for name in heads.EAGLES for file in ("", "m.gguf")]
)
def test_eagle_gives_the_logits_of_llama_cpp(unquantized, name, file):
    expected = np.load(HEAD_SPECIMENS / name / "logits.npy")
    with small(heads.EAGLE_MODEL, device="reference", draft=HEAD_SPECIMENS / name / file) as llm:
        chains = forced_chains(llm, lambda chain: WRONG)
        llm.generate(PROMPT, GREEDY, max_tokens=DEPTH + 2)
    actual, is_listed = np.array(chains[0].logits), np.isfinite(expected[0])
    assert np.array_equal(np.isfinite(actual), np.isfinite(expected))
    assert tiny.error(actual[:, is_listed], expected[:, is_listed]) < 0.03  # it rounds to bfloat16


@pytest.mark.parametrize("name", by_default([HYBRID, "glm4_moe"], "glm4_moe"))
def test_the_heads_cache_follows_batches_preemption_and_saved_sessions(tmp_path, unquantized, name):
    folder = heads.with_mtp(name, tmp_path / "m")
    prompts = [tiny.some_tokens(45 + 5 * seed, seed=seed) for seed in (1, 2, 3)]
    judge = heads.mtp_judge(folder)

    def error(chain):
        return tiny.error(np.array(chain.logits[:1]), judge(chain.context, []))

    with small(folder, device="reference", cache_size=256, prefix_cache=0) as llm:
        chains = forced_chains(llm, lambda chain: WRONG)
        llm.session().feed(PROMPT).save(tmp_path / "session")
        llm.generate(prompts, GREEDY, max_tokens=20)  # they outgrow the four pages
        assert max(map(error, chains[::-4])) < TOLERANCES["reference"]
        session = llm.session(tmp_path / "session")
        assert session.generate(GREEDY, max_tokens=8).cached_tokens == len(PROMPT)
    assert error(chains[-1]) < 0.2  # one of its tokens lacked the features before it


def all_uses(llm, path):
    """The results of each way to use a model."""
    sampled = Sampling(temperature=0.8, seed=1, ignore_eos=True, logprobs=1)
    prompts = [PROMPT, PROMPT[:40], [*PROMPT, 5, 6], PROMPT[3:]]
    results = [
        *llm.generate(prompts, sampled, max_tokens=12),
        llm.generate(PROMPT, GREEDY, max_tokens=9),
    ]
    results += [llm.generate(PROMPT, GREEDY, max_tokens=9, lora=name) for name in llm.adapters]
    session = llm.session(path) if path.exists() else llm.session().feed(PROMPT)
    session.save(path)
    logits, fork = session.logits, session.fork()
    results += [each.generate(GREEDY, max_tokens=9) for each in (session, fork)]
    return [logits.tolist(), *((result.tokens, result.logprobs) for result in results)]


@pytest.mark.parametrize(
    ("kind", "options"),
    by_default(
        [
            ("mtp", {}),
            ("eagle", {}),
            ("assistant", {"cache_bits": 4}),
        ],
        ("mtp", {}),
    ),
)
def test_a_head_changes_no_bit_of_any_output(tmp_path, hybrid, kind, options):
    model, draft = hybrid, "auto"
    if kind == "eagle":
        (llama := tiny.llama()).save_pretrained(model := tmp_path / "llama")
        draft = heads.save_eagle(llama, tmp_path / "head")
        adapter = LoraConfig(r=4, target_modules=["v_proj", "lm_head"], init_lora_weights=False)
        get_peft_model(llama, adapter).save_pretrained(
            tmp_path / "lora", save_embedding_layers=False
        )
        options = options | {"lora": {"tuned": tmp_path / "lora"}}
    elif kind == "assistant":
        model, draft = (folder / heads.ASSISTANTS[1] for folder in (GGUF_SPECIMENS, HEAD_SPECIMENS))
    load = partial(small, model, device="cpu", chunk_size=24, **options)
    with load(draft=None) as llm:
        expected = all_uses(llm, tmp_path / "session")
    with load(draft=draft) as llm:  # which opens the session of a model without a head
        assert all_uses(llm, tmp_path / "session") == expected
        chains = forced_chains(llm, lambda chain: int(chain.logits[-1].argmax()))
        assert all_uses(llm, tmp_path / "session") == expected and chains


def test_a_shortlist_is_the_start_of_the_logits_and_takes_no_memory(tmp_path, monkeypatch):
    folder = heads.saved_with_mtp(model_of("glm4_moe", vocab_size=1024), tmp_path)

    def first_logits(prompt):
        with small(folder, device="reference") as llm:
            chains = forced_chains(llm, lambda chain: WRONG)
            llm.generate(prompt, GREEDY, max_tokens=DEPTH + 2)
        return np.array(chains[0].logits)

    def weight_bytes():
        options = (LoadOptions(device=name, quant="q4") for name in ("cpu", "cuda"))
        return [LoadPlan(folder, each).footprint.weights for each in options]

    whole, size = first_logits(PROMPT[:20]), weight_bytes()
    allow_shortlists(monkeypatch, 128)
    assert tiny.error(first_logits(PROMPT[:20]), whole[:, :256]) < 1e-3 and weight_bytes() == size
    assert first_logits([token + 500 for token in PROMPT]).shape == whole.shape


@pytest.mark.exhaustive
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("make", [packed.exl3, packed.gptq])
def test_a_shortlist_reads_the_first_rows_of_a_packed_matrix(tmp_path, make, device):
    matrix, x = packed.matrix(tmp_path, make, 384, 128), ops.InputRows(128)
    whole, first = ops.Linear(x, matrix), ops.Linear(x, draft_head._first_rows(matrix, 128))
    backend = backend_for(device)(whole, Resources([0, 0], 1, 1, 1, 1), heads=[first])
    rows = np.random.default_rng(0).standard_normal((1, 128), np.float32)
    batch = [ScheduledChunk([0], 0, [], 1, input_rows=rows)]
    assert tiny.error(backend.step_head(0, batch), backend.step(batch)[:, :128]) < 1e-3
    backend.close()


def test_the_gpus_first_use_check_passes_the_ops_that_only_heads_have(tmp_path, monkeypatch):
    """A back end runs that check only on a real GPU."""
    pytest.importorskip("triton")
    from treadle.backends.cuda import check
    from treadle.backends.cuda.device import current_device

    monkeypatch.setattr(check, "_STEPS", (2, 1))
    allow_shortlists(monkeypatch, 128)
    folder = heads.saved_with_mtp(model_of(HYBRID, vocab_size=512), tmp_path)
    plan = LoadPlan(folder, LoadOptions(device="cuda", quant="q8"))
    [share] = plan.device_map.shares
    every = ops.in_order(*optimize_all(share.graph, *share.heads))
    [previous] = [op for op in every if isinstance(op, ops.PreviousRow)]
    [shortlist] = [op for op in every if isinstance(getattr(op, "matrix", None), FirstRows)]
    for op in previous, shortlist:
        assert check.measure_error(op, current_device(), plan.resources) < 0.01


def test_gemmas_assistant_has_no_shortlist(monkeypatch):
    """In Gemma 4's vocabulary of 262,144 tokens, the comma is 236,764."""
    allow_shortlists(monkeypatch, 8)
    model, draft = (folder / heads.ASSISTANTS[0] for folder in (GGUF_SPECIMENS, HEAD_SPECIMENS))
    assert len(LoadPlan(model, LoadOptions(device="cpu", draft=draft)).head.draft_graphs()) == 1


def test_an_assistants_index_of_the_vocabulary_is_passed_over(tmp_path):
    name = heads.ASSISTANTS[0]
    reader = gguf.GGUFReader(HEAD_SPECIMENS / name / "mtp-m.gguf")
    writer = gguf.GGUFWriter(tmp_path / "head.gguf", "gemma4-assistant")
    for key, field in reader.fields.items():
        if key.startswith("gemma4-assistant."):
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.add_tensor("masked_embd_centroids.weight", np.ones((4, 8), np.float32))
    writer.add_tensor("masked_embd_ordering", np.arange(203, dtype=np.int32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert status(GGUF_SPECIMENS / name, draft=tmp_path / "head.gguf") == "Gemma 4 assistant"


@pytest.mark.parametrize("quant", [None, "q4"])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_plan_counts_the_head_but_no_second_embedding(tmp_path, device, quant):
    folder = heads.saved_with_mtp(model_of("glm4_moe", vocab_size=20_000), tmp_path)
    options = partial(LoadOptions, device=device, quant=quant)
    plain, headed = (LoadPlan(folder, options(draft=draft)) for draft in (None, "auto"))
    added = headed.footprint.weights - plain.footprint.weights
    assert (
        0 < added < plain.model.embedding.table.nbytes and headed.needed_bytes > plain.needed_bytes
    )
    assert headed.footprint.pages[0] * 2 == plain.footprint.pages[0] * 3


def test_a_head_that_cannot_be_used_is_left_out_unless_it_was_asked_for(hybrid):
    def check(reason, **options):
        assert re.match(f"not used: .*{reason}", status(hybrid, **options))
        with pytest.raises(TreadleError, match=reason):
            LLM(hybrid, device="cpu", draft="mtp", **options)

    assert status(hybrid) == status(hybrid, draft="mtp") == "MTP"
    assert not status(hybrid, draft="ngram")
    check("one device", tensor_parallel=2)
    check(
        "memory",
        memory=(LoadPlan(hybrid, LoadOptions(device="cpu", draft=None)).needed_bytes + 9) / 1e9,
    )
    tensors = load_file(file := hybrid / "model.safetensors")
    save_file(tensors | {"mtp.novel.weight": torch.ones(3)}, file)
    check("no place for .*novel")
    save_file(tensors | {"mtp.norm.weight": torch.ones(16, dtype=torch.int8)}, file)
    check("stores mtp.norm.weight as I8")


@pytest.mark.parametrize("faulty", ["head_shares", "ReferenceBackend.step_head"])
def test_a_head_that_fails_to_load_or_run_is_left_out_with_a_warning(
    hybrid, monkeypatch, caplog, faulty
):
    def fail(*_):
        raise TreadleError("no kernel for it")

    monkeypatch.setattr(f"treadle.backends.reference.backend.{faulty}", fail)
    with small(hybrid, device="reference") as llm:
        assert len(llm.generate(PROMPT, GREEDY, max_tokens=8).tokens) == 8
    assert caplog.messages == ["The draft head failed to load, so it is left out: no kernel for it"]
    with pytest.raises(TreadleError, match="no kernel"):
        small(hybrid, device="reference", draft="mtp")


def test_the_head_that_fits_is_found_among_the_files_beside_a_model(tmp_path):
    model = Path(shutil.copy(GGUF_SPECIMENS / HYBRID / "m.gguf", tmp_path / "m-Q8_0.gguf"))
    shutil.copy(HEAD_SPECIMENS / "gemma4_text-small" / "mtp-m.gguf", tmp_path / "mtp-m-Q8_0.gguf")
    (tmp_path / "mtp-m-F16.gguf").write_bytes(b"GGUF, cut short")
    assert status(model).startswith("not used: the draft head does not fit the model")
    (tmp_path / "MTP").mkdir()
    shutil.copy(HEAD_SPECIMENS / HYBRID / "mtp-m.gguf", tmp_path / "MTP" / "m-MTP.gguf")
    assert status(model) == status(tmp_path) == "MTP"

    shutil.copytree(GGUF_SPECIMENS / "gemma4_text-small", tmp_path / "gemma")
    shutil.copytree(HEAD_SPECIMENS / "gemma4_text-small", tmp_path / "gemma-assistant")
    assert status(tmp_path / "gemma") == "Gemma 4 assistant"


@pytest.mark.parametrize(
    ("model", "draft", "message"),
    [
        (GGUF_SPECIMENS / HYBRID, "mtp", "has no MTP layers or other draft head"),
        (GGUF_SPECIMENS / "llama", HEAD_SPECIMENS / "eagle3", "some of the model's 2 layers"),
        (GGUF_SPECIMENS / "phi3", HEAD_SPECIMENS / HYBRID / "mtp-m.gguf", "does not fit the model"),
        (GGUF_SPECIMENS / "llama", HEAD_SPECIMENS / HYBRID / "mtp-m.gguf", "not like the model's"),
        (GGUF_SPECIMENS / "llama", HEAD_SPECIMENS / "gemma4_text-small", "its own Gemma 4"),
        (HEAD_SPECIMENS / "eagle3", None, "is a draft head, not a language model"),
        (HEAD_SPECIMENS / HYBRID / "mtp-m.gguf", None, "is a draft head, not a language model"),
    ],
)
def test_a_wrong_head_is_refused_with_the_reason(model, draft, message):
    with pytest.raises(TreadleError, match=message):
        status(model, draft=draft)


def test_a_head_with_tokens_past_the_vocabulary_is_refused(tmp_path):
    head = shutil.copytree(HEAD_SPECIMENS / "eagle3-normed", tmp_path / "head")
    tensors = load_file(file := head / "model.safetensors")
    save_file(tensors | {"d2t": tensors["d2t"] + 100}, file)
    with pytest.raises(TreadleError, match="tokens that the model lacks"):
        status(heads.EAGLE_MODEL, draft=head)


def train_mtp(folder, steps):
    """Teach a folder's MTP layer its model's next-token distribution, on random tokens."""
    (model, mtp), tokens = heads.load_mtp(folder), torch.randint(203, (256, 24))
    previous, wanted = heads.previous_hidden(model, tokens), (4 * model(tokens).logits).softmax(-1)
    layer = mtp.layers[0].requires_grad_(True)
    optimizer = torch.optim.Adam(layer.parameters(), 1e-2)
    for step in range(steps):
        optimizer.param_groups[0]["lr"], rows = 1e-2 * (1 - step / steps), torch.randint(256, (12,))
        logits = 4 * model.lm_head(heads.mtp_hidden(mtp, tokens[rows], previous[rows]))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits.mT, wanted[rows].mT).backward()
        optimizer.step()
    names = {"eh_proj": "fc", "enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden"}
    names |= {"post_norm": "norm", "mtp_block": "layers.0"}
    tensors = load_file(file := folder / "model.safetensors")
    for name, tensor in layer.state_dict().items():
        module, rest = name.split(".", 1)
        tensors[f"mtp.{names[module]}.{rest}"] = tensor
    save_file(tensors, file)


def test_a_trained_head_saves_a_hybrid_its_steps(tmp_path, monkeypatch):
    record = Speculation.record  # steps seem slow, so that the clock decides nothing
    monkeypatch.setattr(Speculation, "record", lambda *given: record(*given[:-1], 1e3))
    model = model_of(HYBRID, rms_norm_eps=0.01)
    model.model.embed_tokens.weight *= 12  # like a real model's, its tokens outweigh their context
    folder, prompts = heads.saved_with_mtp(model, tmp_path), [PROMPT[n : n + 6] for n in range(3)]

    def generate():
        with small(folder, device="reference") as llm:
            results = llm.generate(prompts, GREEDY, max_tokens=20)
        return [each.tokens for each in results], sum(each.accepted_drafts for each in results)

    tokens, by_chance = generate()
    train_mtp(folder, 150)
    same_tokens, accepted = generate()
    assert same_tokens == tokens and by_chance < 5 and accepted > 10
