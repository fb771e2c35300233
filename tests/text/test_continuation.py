from treadle.text.tokenizers.from_folder import tokenizer_from_folder


def test_text_that_continues_other_text_gets_no_bos_and_no_space(spm_model, tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(spm_model)
    tokenizer = tokenizer_from_folder(tmp_path)
    for rest in (" world", "ish", "\nthere"):
        ids = tokenizer.encode("Hello") + tokenizer.encode(rest, continues=True)
        assert ids.count(tokenizer.bos_id) == 1
        assert tokenizer.decode(ids, special=False) == "Hello" + rest
