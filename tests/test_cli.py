import io
import json
import signal
import subprocess
import sys

import pytest
from support import families, tiny

from treadle import Sampling
from treadle.cli.main import main, parse


def output_of(capsys, *arguments):
    assert main(list(map(str, arguments))) == 0
    return capsys.readouterr().out


def test_generate_prints_only_the_text(capsys, smol):
    flags = ["-m", tiny.SMOL, "--device", "cpu", "--max-tokens", 9, "--seed", 3]
    expected = smol.generate(["One", "Two"], Sampling(seed=3), max_tokens=9, n=2)
    assert output_of(capsys, "generate", "One", *flags) == expected[0].text + "\n"
    results = json.loads(output_of(capsys, "generate", "One", *flags, "Two", "-n", 2, "--json"))
    assert [result["text"] for result in results] == [result.text for result in expected]


def test_a_prompt_file_from_windows_reads_as_a_clean_one(capsys, smol, monkeypatch):
    content = "\N{BOM}Café\r\nau".encode()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    [result] = json.loads(
        output_of(capsys, "generate", "-m", tiny.SMOL, "--max-tokens", 1, "--json")
    )
    assert result["prompt_tokens"] == len(smol.tokenizer.encode("Café\nau"))


def test_a_file_gets_utf8_whatever_the_locale(folder, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii"))
    assert main(["info", "-m", str(folder)]) == 0
    assert str(folder) in written.getvalue().decode()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "Hi"], "no model was given"),
        (["generate", "-m", "./nowhere", "Hi"], "there is no model at './nowhere'"),
        (["generate", "-m", "TINY", "Hi"], "no tokenizer"),
        (["generate", "-m", "TINY", ""], "empty"),
        (["generate", "-m", "TINY", "Hi", "--top-p", "7"], "top_p"),
        (["generate", "-m", tiny.SMOL, "-l", "4", "a b c d e"], "too long"),
        (["generate", "-m", tiny.SMOL, "-cs", "4", "a b c d e"], "raise --cache-size"),
        (["info", "-m", "~nobody-at-all/x"], "there is no model"),
        (["bench", "--synthetic", "llama-9"], "llama-3.1-8b"),
        (["bench", "-m", "TINY", "--batch", "0"], "--batch"),
        (["info", "-m", "TINY", "-l", "200", "-cs", "100"], "cannot hold"),
    ],
)
def test_a_refusal_is_one_line(capsys, tiny_folder, arguments, message):
    assert main([str(tiny_folder) if each == "TINY" else each for each in arguments]) == 1
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err


def test_info_works_from_headers(capsys):
    facts = json.loads(output_of(capsys, "info", "-m", tiny.SMOL, "--quant", "q4", "--json"))
    assert facts["parameters"] == 134_515_008 - 61 * 576  # the published count, less the norms
    assert (facts["layer_bits_per_weight"], facts["head_bits_per_weight"]) == (4.53125, 6.25)
    assert facts["weight_bytes"] == pytest.approx(
        106_168_320 * 4.53125 / 8 + 28_311_552 * 6.25 / 8, 0.02
    )
    assert facts["kernels"] in output_of(capsys, "info")


def test_bench_covers_lengths_and_batches(capsys, tiny_folder, tmp_path):
    flags = ["-m", tiny_folder, "-l", 700, "--batch", 3, "--json", "--plot", tmp_path / "b.png"]
    report = json.loads(output_of(capsys, "bench", *flags))
    assert [row["length"] for row in report["prefill"]] == [256, 512, 700]
    assert [row["context"] for row in report["decode"]] == [0, 256, 512, 599]
    assert [row["batch"] for row in report["batches"]] == [2, 3]
    assert (tmp_path / "b.png").read_bytes().startswith(b"\x89PNG")


def test_bench_counts_the_experts_that_a_whole_batch_reads(capsys, tmp_path):
    model = families.model_of("mixtral", num_hidden_layers=1)
    model.save_pretrained(tmp_path)
    flags = ["-m", tmp_path, "--device", "reference", "-l", 4, "-cs", 1024, "--batch", 4, "-spf"]
    report = json.loads(output_of(capsys, "bench", *flags, "--json"))
    one, two, four = (
        1e9 * row["gb_per_second"] * row["batch"] / row["tokens_per_second"]
        for row in (report["decode"][0], *report["batches"])
    )
    experts = 4 * sum(each.numel() for name, each in model.named_parameters() if "experts" in name)
    missed = 1 - model.config.num_experts_per_tok / model.config.num_local_experts
    kv_cache = 1.5 * report["cache_bytes_per_token"]  # on average, over three steps
    assert two - one == pytest.approx(experts * (missed - missed**2) + kv_cache, abs=4)
    assert four - one == pytest.approx(experts * (missed - missed**4) + 3 * kv_cache, abs=4)


def test_bench_times_loading(capsys, tiny_folder):
    report = json.loads(output_of(capsys, "bench", "-m", tiny_folder, "--load", "--json"))
    [shard] = report["shards"]
    assert shard.pop("shard") == "model.safetensors"
    assert min(*shard.values(), report["cold_load_gb_per_second"]) > 0
    assert "direct cold GB/s" in output_of(capsys, "bench", "-m", tiny_folder, "--load", "-fst")


def test_bench_runs_a_synthetic_shape(capsys):
    flags = ["--synthetic", "smollm2-135m", "-max_length", 256, "-spf", "-swu", "--batch", 1]
    table = output_of(capsys, "bench", *flags)
    assert "134,479,872" in table
    assert "\ndecode\n" in table
    assert "prefill" not in table


@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
def test_ctrl_c_ends_without_a_traceback(smol):
    flags = ["-m", tiny.SMOL, "Hi", "--ignore-eos", "--max-tokens", "8000"]
    process = subprocess.Popen(
        [sys.executable, "-m", "treadle", "generate", *flags],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    process.stdout.read(1)
    process.send_signal(signal.SIGINT)
    assert b"Traceback" not in process.communicate()[1]
    assert process.returncode == 130


@pytest.mark.parametrize(
    ("arguments", "prompts"),
    [("a -n 2 b", ["a", "b"]), ("-n 2 -- -a --json", ["-a", "--json"])],
)
def test_prompts_stand_between_flags_or_after_two_hyphens(arguments, prompts):
    args = parse(["generate", *arguments.split()])
    assert (args.prompts, args.n, args.json) == (prompts, 2, False)
