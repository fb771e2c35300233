"""Loading tokenizers.

`auto` picks a model's tokenizer, which `from_folder` or `from_gguf` reads. `hf_tokenizers`,
`sentencepiece` and `rwkv_world` are the three kinds of vocabulary. To add a GGUF pre-tokenizer,
give it a row in `PRE_TOKENIZERS` in `gguf_pre_tokenizers.py`.
"""
