"""Random draft heads, the judges of their logits, and a way to make a head draft."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Gemma4AssistantForCausalLM
from transformers.modeling_layers import MtpModel

from support import tiny
from support.families import GGUF_SPECIMENS, specimen
from treadle import Sampling

HEAD_SPECIMENS = Path(__file__).parents[1] / "head_specimens"  # written by freeze_draft_heads.py
MTP = ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "glm4_moe", "deepseek_v3"]
ASSISTANTS = ["gemma4_text-small", "gemma4_text-large"]
EAGLES, EAGLE_MODEL = ["eagle3", "eagle3-normed"], HEAD_SPECIMENS / "llama.gguf"
PROMPT, DEPTH, WRONG = tiny.some_tokens(61), 3, 7  # drafts cross the end of the first page
GREEDY = Sampling(temperature=0, ignore_eos=True)


def random_like(tensor):
    mean, deviation = (0, tensor.shape[-1] ** -0.5) if tensor.ndim > 1 else (0.7, 0.3)
    return torch.empty(tensor.shape).normal_(mean, deviation).to(torch.bfloat16)


def random_mtp(config, tensors):
    """An MTP layer like the model's layer 1, under the names that its family publishes."""
    width, ours = config["hidden_size"], "model.layers.1."
    if config["model_type"].startswith("qwen"):
        layer, names = (
            "mtp.layers.0.",
            ["fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"],
        )
        names = [f"mtp.{name}.weight" for name in names]
    else:
        layer = f"model.layers.{config['num_hidden_layers']}."
        names = [
            f"{layer}{name}.weight" for name in ("eh_proj", "enorm", "hnorm", "shared_head.norm")
        ]
    like = {name.replace(ours, layer): each for name, each in tensors.items() if ours in name}
    like |= zip(names, map(torch.empty, [(width, 2 * width), width, width, width]), strict=True)
    return {name: random_like(each) for name, each in like.items()}


def random_eagle(config, seed=0):
    torch.manual_seed(seed)
    width, inner, size = (config[name] for name in ("hidden_size", "intermediate_size", "head_dim"))
    queries, kv = size * config["num_attention_heads"], size * config["num_key_value_heads"]
    layer = dict.fromkeys(["hidden_norm", "input_layernorm", "post_attention_layernorm"], width)
    layer |= {"self_attn.q_proj": (queries, 2 * width), "self_attn.o_proj": (width, queries)}
    layer |= dict.fromkeys(["self_attn.k_proj", "self_attn.v_proj"], (kv, 2 * width))
    layer |= dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], (inner, width))
    layer |= {"mlp.down_proj": (width, inner)}
    vocabulary, listed = config["vocab_size"], config["draft_vocab_size"]
    shapes = {"fc": (width, 3 * width), "norm": width, "lm_head": (listed, width)}
    shapes |= {"embed_tokens": (vocabulary, width)} | {f"midlayer.{n}": s for n, s in layer.items()}
    ids = torch.randperm(vocabulary)[:listed].sort().values
    tables = {"d2t": ids - torch.arange(listed), "t2d": torch.isin(torch.arange(vocabulary), ids)}
    return {f"{name}.weight": random_like(torch.empty(s)) for name, s in shapes.items()} | tables


def save_eagle(model, folder):
    """Save a random EAGLE-3 head, with a copy of the embedding, for one of transformers' models."""
    config = tiny.SETTINGS | {"head_dim": 16, "num_hidden_layers": 1, "draft_vocab_size": 96}
    config["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [-1, 0, 1]}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    tensors = random_eagle(config) | {"embed_tokens.weight": model.get_input_embeddings().weight}
    save_file(
        {name: each.float() if "weight" in name else each for name, each in tensors.items()},
        folder / "model.safetensors",
    )
    return folder


def with_mtp(name, folder):
    """Write a specimen's checkpoint with its MTP layer inside."""
    folder.mkdir()
    tensors = load_file(GGUF_SPECIMENS / name / "model.safetensors")
    save_file(
        tensors | load_file(HEAD_SPECIMENS / name / "mtp.safetensors"), folder / "model.safetensors"
    )
    (folder / "config.json").write_text((GGUF_SPECIMENS / name / "config.json").read_text())
    return folder


def saved_with_mtp(model, folder):
    """Save one of transformers' models, with a random MTP layer inside."""
    model.save_pretrained(folder)
    tensors = load_file(file := folder / "model.safetensors")
    layer = random_mtp(model.config.to_dict(), tensors)
    save_file(tensors | {name: each.float() for name, each in layer.items()}, file)
    return folder


def load_mtp(folder):
    """transformers' model, and its MTP layer. It must be told that a tiny model has one."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.config.num_mtp_layers, model.config.mtp_layer_types = 1, ["full_attention"]
    layer = re.escape(f"model.layers.{model.config.num_hidden_layers}.")
    model._keys_to_ignore_on_load_unexpected = ["^mtp.*", layer]
    model.model.layers.append(model.model.layers[1])  # it takes the last layer as its pattern
    mtp = MtpModel.from_pretrained(model)
    del model.model.layers[-1]
    return model.requires_grad_(False), mtp.requires_grad_(False)


def mtp_hidden(mtp, tokens, previous):
    """The layer's result for tokens, each with the hidden state of the one before."""
    positions = torch.arange(tokens.shape[1]).expand(len(tokens), -1)
    return mtp.forward_layer(0, previous, positions, None, input_ids=tokens)


def previous_hidden(model, tokens):
    """For each token, the model's hidden state of the one before. The first has zeros."""
    hidden = model.model(tokens[:, :-1]).last_hidden_state
    return torch.cat([0 * hidden[:, :1], hidden], 1)


def mtp_judge(folder):
    """A function from tokens and drafts to the head's logits after the tokens and each draft."""
    model, mtp = load_mtp(folder)

    def judge(tokens, drafts):
        previous, every = (
            previous_hidden(model, torch.tensor([tokens])),
            torch.tensor([tokens + drafts]),
        )
        for _ in range(len(drafts) + 1):
            hidden = mtp_hidden(mtp, every[:, : previous.shape[1]], previous)
            previous = torch.cat([previous, hidden[:, -1:]], 1)
        return model.lm_head(previous[0, len(tokens) :]).numpy()

    return judge


def assistant_judge(name):
    model = specimen(name)[1]
    assistant = Gemma4AssistantForCausalLM.from_pretrained(
        HEAD_SPECIMENS / name, dtype=torch.float32
    )

    @torch.no_grad()
    def judge(tokens, drafts):
        result = model.model(torch.tensor([tokens[:-1]]), return_shared_kv_states=True)
        shared, seen = dict(result.shared_kv_states), model.config.sliding_window - 1
        shared["sliding_attention"] = [each[:, :, -seen:] for each in shared["sliding_attention"]]
        hidden, position, logits = (
            result.last_hidden_state[:, -1:],
            torch.tensor([[len(tokens) - 1]]),
            [],
        )
        for token in tokens[-1], *drafts:
            both = torch.cat([model.get_input_embeddings()(torch.tensor([[token]])), hidden], -1)
            result = assistant(inputs_embeds=both, position_ids=position, shared_kv_states=shared)
            hidden = result.last_hidden_state
            logits.append(result.logits[0, 0].numpy())
        return np.array(logits)

    return judge


@dataclass(eq=False)
class Chain:
    """One step's drafts for a job, with the logits that the head gave before each."""

    job: object
    generation: object
    context: list
    tokens: list = field(default_factory=list)
    logits: list = field(default_factory=list)


def forced_chains(llm, choose):
    """Make the head take DEPTH steps whenever it can. `choose(chain)` gives each draft.

    The list that is returned gets every chain.
    """
    chains, core = [], llm._engine.call(lambda core: core)

    def propose(jobs, spare_rows, *_):
        own = [Chain(job, job.generation, job.tokens.copy()) for job in jobs]
        going = [chain for chain in own if chain.generation and chain.generation.room > DEPTH]
        for _ in range(min(DEPTH, spare_rows // len(jobs))):
            for chain, row in zip(going.copy(), core._head.next_logits(going), strict=True):
                if row is None:
                    going.remove(chain)
                else:
                    chain.logits.append(row.copy())
                    chain.tokens.append(choose(chain))
        chains.extend(chain for chain in own if chain.tokens)
        return [chain.tokens for chain in own]

    core._speculation.propose, core._speculation.record = propose, lambda *_: None
    return chains
