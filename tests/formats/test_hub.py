"""Hub ids, through the real client and its cache, against a hub that lives in this process."""

import contextlib
import hashlib
import json
import re
import shutil
from pathlib import Path

import httpx2
import huggingface_hub
import pytest
from huggingface_hub.errors import EntryNotFoundError
from huggingface_hub.utils._http import default_client_factory

from treadle import TreadleError
from treadle.formats.hub import locate
from treadle.formats.lora.files import locate_adapter

SHARDS = [f"model-{n}-of-2.safetensors" for n in (1, 2)]
SMALL_FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "generation_config.json"]
FOLDER = [*SMALL_FILES, *SHARDS, "chat_template.jinja"]
FIRST, SECOND = "1" * 40, "2" * 40


class Hub:
    """One repository, a/b, whose files hold `{}` unless `contents` says otherwise."""

    def __init__(self, cache):
        self.cache = cache / "models--a--b"
        self.names, self.contents, self.commits = [], {}, [FIRST]
        self.is_online = True
        self.requests, self.fetched = [], []

    def answer(self, request):
        path = request.url.path
        self.requests.append(path)
        if not self.is_online:
            raise httpx2.ConnectError("no network")
        asked = re.search("[12]{40}", path)
        commit = asked[0] if asked else self.commits[-1]
        if commit not in self.commits:
            return httpx2.Response(404, headers={"X-Error-Code": "RevisionNotFound"})
        if "/tree/" in path:
            files = [{"type": "file", "path": n, "size": 2, "oid": "0"} for n in self.names]
            return httpx2.Response(200, json=files)
        if path.startswith("/api/"):
            files = [{"rfilename": name} for name in self.names]
            return httpx2.Response(200, json={"id": "a/b", "sha": commit, "siblings": files})
        name, headers = path.split("/", 5)[-1], {"X-Repo-Commit": commit}
        if name not in self.names:
            return httpx2.Response(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        if request.method == "GET":
            self.fetched.append(name)
        headers["ETag"] = hashlib.sha256(f"{commit}/{name}".encode()).hexdigest()
        content = json.dumps(self.contents.get(name, {})).encode()
        return httpx2.Response(200, headers=headers, content=content)

    def lose(self, name):
        path = self.cache / "snapshots" / FIRST / name
        path.resolve().unlink()
        path.unlink(missing_ok=True)

    def forget_listing(self):
        shutil.rmtree(self.cache / "trees")

    def fetch_one_by_one(self, names):
        """As transformers does, which leaves no listing, but a note of each 404."""
        for name in names:
            with contextlib.suppress(EntryNotFoundError):
                huggingface_hub.hf_hub_download("a/b", name)

    def locate_unasked(self, model="a/b"):
        self.requests.clear()
        path = locate(model)
        assert not self.requests
        return path


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    transport = httpx2.MockTransport(hub.answer)
    huggingface_hub.set_client_factory(lambda: httpx2.Client(transport=transport))
    yield hub
    huggingface_hub.set_client_factory(default_client_factory)


def test_only_the_tag_is_fetched_from_its_branch(hub):
    hub.names = ["m-Q4_K_M.gguf", "m-Q8_0.gguf", "config.json"]
    path = locate("a/b@4.0bpw:Q4_K_M")
    assert hub.fetched == [path.name] == hub.names[:1]
    assert any(request.endswith("/4.0bpw") for request in hub.requests)
    assert hub.locate_unasked("a/b@4.0bpw:q4_k_m") == path


def test_a_draft_head_comes_with_its_model_but_is_never_waited_for(hub):
    hub.names = ["m-Q4_K_M.gguf", "m-Q8_0.gguf", "mtp-m-BF16.gguf", "mtp-m-Q8_0.gguf"]
    path = locate("a/b:Q4_K_M")
    assert sorted(hub.fetched) == ["m-Q4_K_M.gguf", "mtp-m-Q8_0.gguf"]
    hub.lose("mtp-m-Q8_0.gguf")
    assert hub.locate_unasked("a/b:Q4_K_M") == path


def test_a_tag_fetches_one_projector_too_which_a_cached_copy_can_do_without(hub):
    hub.names = ["m-Q4_K_M.gguf", *(f"mmproj-{kind}.gguf" for kind in ("F32", "BF16", "Q8_0"))]
    path = locate("a/b:Q4_K_M")
    assert sorted(hub.fetched) == ["m-Q4_K_M.gguf", "mmproj-BF16.gguf"]
    hub.lose("mmproj-BF16.gguf")
    assert hub.locate_unasked("a/b:Q4_K_M") == path


def test_a_folder_comes_with_its_image_settings_which_a_cached_copy_can_do_without(hub):
    hub.names = ["config.json", "model.safetensors", "preprocessor_config.json"]
    path = locate("a/b")
    assert sorted(hub.fetched) == hub.names
    hub.lose("preprocessor_config.json")
    assert hub.locate_unasked() == path


def test_a_repositorys_only_model_is_found_without_the_network(hub):
    hub.names = ["README.md", "m.gguf", "m.mmproj-f16.gguf"]
    path = locate("a/b")
    assert path.name == "m.gguf" and sorted(hub.fetched) == hub.names[1:]
    assert hub.locate_unasked() == path
    hub.forget_listing()
    assert hub.locate_unasked() == path


@pytest.mark.parametrize("is_listed", [True, False])
@pytest.mark.parametrize("lost", FOLDER)
def test_a_download_cut_short_is_refused_offline_and_completed_online(hub, lost, is_listed):
    hub.names = [*FOLDER, "consolidated.safetensors", "pytorch_model.bin"]
    folder = locate("a/b")
    assert sorted(hub.fetched) == sorted(FOLDER)
    if not is_listed:
        hub.forget_listing()
    assert hub.locate_unasked() == folder
    hub.lose(lost)
    hub.is_online = False
    with pytest.raises(TreadleError, match="nor whole" if lost in SHARDS else f"lacks {lost}"):
        locate("a/b")
    hub.is_online, hub.fetched = True, []
    assert locate("a/b") == hub.locate_unasked() == folder
    assert hub.fetched == [lost]


@pytest.mark.parametrize(
    "lost",
    [
        "additional_chat_templates/tool_use.jinja",
        "chat_template.json",
        "special_tokens_map.json",
        "quantize_config.json",
        "model.safetensors.index.json",
    ],
)
def test_the_listing_shows_rarer_files_to_be_lacking(hub, lost):
    hub.names = [*SMALL_FILES, *SHARDS, lost]
    huggingface_hub.snapshot_download("a/b", ignore_patterns=lost)
    assert (locate("a/b") / lost).exists()


def test_files_that_add_nothing_are_not_missed(hub):
    needless = ["chat_template.json", "processor_config.json", "tokenizer.model"]
    hub.names = [*FOLDER, *needless, "quantize_config.json"]
    hub.contents["config.json"] = {"quantization_config": {"bits": 4}}
    folder = huggingface_hub.snapshot_download("a/b", allow_patterns=FOLDER)
    assert hub.locate_unasked() == Path(folder)


def test_what_transformers_cached_is_whole_unless_a_processor_may_have_the_template(hub):
    hub.names = ["config.json", "tokenizer.json", *SHARDS]
    hub.fetch_one_by_one(FOLDER)
    hub.locate_unasked()

    shutil.rmtree(hub.cache)
    hub.names.append("chat_template.json")
    hub.contents["config.json"] = {"vision_config": {}}
    hub.fetch_one_by_one(FOLDER)
    assert (locate("a/b") / "chat_template.json").exists()


def test_a_whole_copy_with_no_listing_is_asked_about_once(hub):
    hub.names = ["config.json", "tokenizer.json", *SHARDS]
    hub.fetch_one_by_one(hub.names)
    assert locate("a/b") == hub.locate_unasked()
    assert hub.fetched == hub.names


@pytest.mark.parametrize("commits", [[FIRST, SECOND], [SECOND]])
def test_a_copy_is_completed_from_its_own_commit_while_the_hub_has_that(hub, commits):
    hub.names = FOLDER
    locate("a/b")
    hub.lose("generation_config.json")
    hub.commits = commits
    folder = locate("a/b")
    assert folder.name == commits[0]
    assert all((folder / name).exists() for name in FOLDER)


def test_a_connection_that_breaks_midway_gives_no_partial_folder(hub, monkeypatch):
    hub.names = FOLDER
    hub.fetch_one_by_one(FOLDER[:-1])
    model_info = huggingface_hub.model_info

    def last_answer(*arguments, **keywords):
        info, hub.is_online = model_info(*arguments, **keywords), False
        return info

    monkeypatch.setattr(huggingface_hub, "model_info", last_answer)
    monkeypatch.setattr("time.sleep", lambda _: None)  # the client waits 23 s between its tries
    with pytest.raises(TreadleError, match=r"lacks chat_template\.jinja"):
        locate("a/b")


@pytest.mark.parametrize("count", [1, 2], ids=["as gpt-oss counts them", "all counted"])
def test_shards_may_be_numbered_from_zero(hub, count):
    hub.names = [*SMALL_FILES, *(f"model-0000{n}-of-0000{count}.safetensors" for n in (0, 1))]
    assert locate("a/b") == hub.locate_unasked()
    assert sorted(hub.fetched) == sorted(hub.names)


def test_weights_that_would_not_be_read_are_not_fetched(hub):
    hub.names = [*SMALL_FILES, "model.safetensors", "model.fp16.safetensors", *SHARDS]
    locate("a/b")
    assert sorted(hub.fetched) == sorted([*SMALL_FILES, "model.safetensors"])


def test_pytorch_weights_that_were_cached_alone_get_their_config(hub):
    hub.names = [*SMALL_FILES, "pytorch_model.bin"]
    hub.fetch_one_by_one(["pytorch_model.bin"])
    assert (locate("a/b") / "config.json").exists()


def test_a_repository_with_its_weights_on_branches_says_so(hub):
    hub.names = ["README.md", "measurement.json"]
    with pytest.raises(TreadleError, match="add an @branch"):
        locate("a/b")


def test_one_adapter_is_fetched_once(hub):
    config, weights = "adapter_config.json", "adapter_model.safetensors"
    names = [config, "adapter_model.bin", weights, "optimizer.pt"]
    hub.names = [*names, *(f"step-9/{name}" for name in names), "r.pth"]
    for tag, file in 2 * [("", weights), (":step-9", f"step-9/{weights}"), (":r.pth", "r.pth")]:
        assert locate_adapter(f"a/b{tag}").match(f"{FIRST}/{file}")
    assert sorted(hub.fetched) == [
        config,
        weights,
        "r.pth",
        f"step-9/{config}",
        f"step-9/{weights}",
    ]
    with pytest.raises(TreadleError, match="has no adapter at step-8"):
        locate_adapter("a/b:step-8")


POOLED = [*SMALL_FILES[:3], "model.safetensors", "modules.json", "1_Pooling/config.json"]


def test_an_embedding_model_comes_with_its_modules(hub):
    dense = ["2_Dense/config.json", "2_Dense/model.safetensors"]
    hub.names = [*POOLED, *dense, "2_Dense/pytorch_model.bin", "onnx/model.onnx", "vocab.txt"]
    locate("a/b")
    assert sorted(hub.fetched) == sorted([*POOLED, *dense])


def test_an_encoder_that_transformers_cached_gets_its_pooling_too(hub):
    hub.names, hub.contents = POOLED, {"config.json": {"model_type": "bert"}}
    hub.fetch_one_by_one(POOLED[:4])
    assert (locate("a/b") / "1_Pooling/config.json").exists()
