"""Tiny sound models of many of transformers' architectures."""

import transformers as hf

_SIZES = {
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "embedding_size", "dim", "emb_dim"], 32),
    **dict.fromkeys(["word_embed_proj_dim", "pooler_hidden_size", "attention_hidden_size"], 32),
    **dict.fromkeys(["intermediate_size", "ffn_dim", "d_ff", "n_inner", "hidden_dim", "dff"], 32),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "moe_intermediate_size"], 32),
    **dict.fromkeys(["shared_expert_intermediate_size", "ffn_hidden_size"], 32),
    **dict.fromkeys(["num_hidden_layers", "n_layer", "n_layers", "num_layers"], 2),
    **dict.fromkeys(["encoder_layers", "decoder_layers", "num_decoder_layers"], 1),
    **dict.fromkeys(["num_attention_heads", "n_head", "n_heads", "num_heads"], 2),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 2),
    **dict.fromkeys(["num_key_value_heads", "num_experts_per_tok"], 2),
    **dict.fromkeys(["num_local_experts", "num_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["head_dim", "d_kv"], 16),
    "rotary_dim": 8,
}
_OWN = {
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "codegen": {"n_head": 4},
    "mamba2": {"num_heads": 4, "n_groups": 1, "state_size": 4, "chunk_size": 8},
    "modernbert": {"cls_token_id": 1, "sep_token_id": 2},
    "marian": {"decoder_vocab_size": None},
}
DECODERS = """apertus biogpt bloom codegen cohere falcon gemma gemma2 gemma3_text glm gpt2
    gpt_bigcode gpt_neo gpt_neox gpt_oss gptj granite lfm2 llama mamba mamba2 mistral mixtral mpt
    olmo2 opt phi phi3 qwen2 qwen3 qwen3_moe stablelm starcoder2 xglm""".split()  # noqa: SIM905
ENCODERS = ["albert", "bert", "deberta-v2", "distilbert", "modernbert", "roberta"]
ENCODER_DECODERS = ["bart", "m2m_100", "marian", "mbart", "t5"]


def tiny(kind, head, tokenizer, **settings):
    cls = hf.CONFIG_MAPPING[kind]
    defaults = vars(cls())
    ids = {f"{n}_token_id": getattr(tokenizer, f"{n}_token_id") for n in ("pad", "bos", "eos")}
    if head == "Seq2SeqLM":
        ids |= {"decoder_start_token_id": tokenizer.eos_token_id, "forced_eos_token_id": None}
    sizes = {name: size for name, size in _SIZES.items() if name in defaults}
    config = cls(**{"vocab_size": len(tokenizer), **sizes, **ids, **_OWN.get(kind, {}), **settings})
    hf.set_seed(0)
    return getattr(hf, f"AutoModelFor{head}").from_config(config)
