"""Hub ids, against a stand-in for the hub's client."""

from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub.errors import CachedRepoTreeNotFoundError

from treadle import TreadleError
from treadle.formats.hub import locate
from treadle.formats.lora_files import locate_adapter

SHARDS = [f"model-{n}-of-2.safetensors" for n in (1, 2)]
FOLDER = ["config.json", *SHARDS, "tokenizer.json", "additional_chat_templates/tool_use.jinja"]


@pytest.fixture(params=["listed", "unlisted"])
def hub(request, tmp_path, monkeypatch):
    """The client caches a repository's listing, but its older versions did not."""
    hub = SimpleNamespace(names=[], fetched=[], asked=[], is_listed=request.param == "listed")

    def info(repo, revision):
        hub.asked.append((repo, revision))
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=name) for name in hub.names])

    def tree(repo, revision):
        if not hub.is_listed:
            raise CachedRepoTreeNotFoundError(repo)
        return [SimpleNamespace(path=name) for name in hub.names]

    def download(repo, revision, allow_patterns=(), **_):
        for name in filter(allow_patterns.__contains__, hub.names):
            hub.fetched.append(name)
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).touch()
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "model_info", info)
    monkeypatch.setattr(huggingface_hub, "get_cached_repo_tree", tree)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return hub


def test_only_the_tag_is_fetched_from_its_branch(hub, tmp_path):
    hub.names = ["m-Q4_K_M.gguf", "m-Q8_0.gguf", "config.json"]
    assert locate("a/b@4.0bpw:Q4_K_M") == locate("a/b@4.0bpw:q4_k_m") == tmp_path / hub.names[0]
    assert (hub.asked, hub.fetched) == ([("a/b", "4.0bpw")], hub.names[:1])


def test_a_repositorys_only_file_is_found_without_the_network(hub, tmp_path):
    hub.names = ["README.md", "m.gguf"]
    assert locate("a/b") == locate("a/b") == tmp_path / "m.gguf"
    assert len(hub.asked) == 1


@pytest.mark.parametrize("lost", [SHARDS[1], "tokenizer.json"])
def test_a_download_that_was_cut_short_goes_on(hub, tmp_path, lost):
    hub.names = [*FOLDER, "consolidated.safetensors", "pytorch_model.bin"]
    assert locate("a/b") == locate("a/b") == tmp_path
    assert hub.fetched == FOLDER
    (tmp_path / lost).unlink()
    assert (locate("a/b") / lost).exists()


def test_a_repository_with_its_weights_on_branches_says_so(hub):
    hub.names = ["README.md", "measurement.json"]
    with pytest.raises(TreadleError, match="add an @branch"):
        locate("a/b")


def test_one_adapter_is_fetched_once(hub, tmp_path):
    config, weights = "adapter_config.json", "adapter_model.safetensors"
    names = [config, "adapter_model.bin", weights, "optimizer.pt"]
    hub.names = [*names, *(f"step-9/{name}" for name in names), "r.pth"]
    for tag, file in 2 * [("", weights), (":step-9", f"step-9/{weights}"), (":r.pth", "r.pth")]:
        assert locate_adapter(f"a/b{tag}") == tmp_path / file
    assert hub.fetched == [config, weights, f"step-9/{config}", f"step-9/{weights}", "r.pth"]
    with pytest.raises(TreadleError, match="has no adapter at step-8"):
        locate_adapter("a/b:step-8")
