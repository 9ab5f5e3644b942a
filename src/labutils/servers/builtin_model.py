"""A tiny untrained model, generated on the spot. Prefill time does not depend on what weights have learned."""

from pathlib import Path

import gguf
import numpy as np

from labutils.common.filler_words import WORDS

NAME = "labutils-builtin"
CONTEXT = 262_144
WIDTH = 64
WINDOW = 512  # tokens that the sliding form's first layer looks back
# The architecture of each form. The last two have a first layer that cannot resume at just any token.
FORMS = {"plain": "llama", "sliding": "gemma3", "hybrid": "qwen35"}

# Ollama refuses tools, thinking and effort unless the template mentions them.
GO_TEMPLATE = """\
{{ if .ThinkLevel }}<|im_start|>effort
{{ .ThinkLevel }}<|im_end|>
{{ end }}{{ if or .System .Tools }}<|im_start|>system
{{ .System }}{{ range .Tools }}
{{ json . }}{{ end }}<|im_end|>
{{ end }}{{ range .Messages }}{{ if ne .Role "system" }}<|im_start|>{{ .Role }}
{{ if .Thinking }}<think>{{ .Thinking }}</think>{{ end }}{{ .Content }}\
{{ if .ToolCalls }}<tool_call>{{ range .ToolCalls }}\
{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}\
{{ end }}</tool_call>{{ end }}<|im_end|>
{{ end }}{{ end }}<|im_start|>assistant
"""

# For llama-server. The opening comment is how a client knows this model under any file name.
JINJA_TEMPLATE = (
    f"{{# {NAME} #}}"
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' + (message.content or '') }}"
    "{% if loop.first and tools %}{% for tool in tools %}{{ '\\n' }}{{ tool | tojson }}{% endfor %}{% endif %}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def write(path: Path, form: str = "plain") -> Path:
    """Write the model as GGUF, in one of FORMS. The bytes are the same every time."""
    # No leading space on the first word, or the reply would not come back as the same tokens.
    reply = ["OK", *(f"▁{word}" for word in WORDS)]
    # SentencePiece reaches a word by merging, so every prefix has to be a token.
    words = [*reply, *WORDS, "assistant"]
    pieces = sorted({word[:end] for word in words for end in range(1, len(word) + 1)})
    kinds = gguf.TokenType
    vocabulary = {
        "<unk>": kinds.UNKNOWN,
        **dict.fromkeys(["<s>", "<|im_end|>", "<|im_start|>"], kinds.CONTROL),
        **{f"<0x{byte:02X}>": kinds.BYTE for byte in range(256)},
        **dict.fromkeys(pieces, kinds.NORMAL),
    }
    ids = {token: index for index, token in enumerate(vocabulary)}

    writer = gguf.GGUFWriter(path, FORMS[form])
    writer.add_name(NAME)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_context_length(CONTEXT)
    writer.add_block_count(1 if form == "plain" else 2)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(1)
    writer.add_head_count_kv(1)
    if form != "plain":
        writer.add_key_length(WIDTH)
        writer.add_value_length(WIDTH)
    if form == "sliding":
        writer.add_sliding_window(WINDOW)
        writer.add_sliding_window_pattern(2)
    if form == "hybrid":
        writer.add_full_attention_interval(2)
        writer.add_rope_dimension_sections([11, 11, 10, 0])
        writer.add_ssm_conv_kernel(4)
        writer.add_ssm_inner_size(WIDTH)
        writer.add_ssm_state_size(WIDTH // 2)
        writer.add_ssm_time_step_rank(2)
        writer.add_ssm_group_count(2)
    writer.add_rope_dimension_count(WIDTH)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(len(ids))
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(vocabulary))
    writer.add_token_types(list(vocabulary.values()))
    writer.add_token_scores([0.0 if token[0] == "▁" else -1.0 for token in ids])  # merge from the space first
    writer.add_unk_token_id(ids["<unk>"])
    writer.add_bos_token_id(ids["<s>"])
    writer.add_eos_token_id(ids["<|im_end|>"])
    writer.add_add_bos_token(False)
    writer.add_add_space_prefix(False)
    writer.add_chat_template(JINJA_TEMPLATE if form == "plain" else f"{{# form {form} #}}{JINJA_TEMPLATE}")
    chain = [ids[token] for token in [*reply, "<|im_end|>"]]
    for name, weights in _weights(len(ids), chain, form).items():
        writer.add_tensor(name if name.endswith(("ssm_a", ".bias")) else f"{name}.weight", weights.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _weights(vocabulary_size: int, chain: list[int], form: str) -> dict[str, np.ndarray]:
    """Return weights that recite `chain`. llama-server answers HTTP 500 to a model that emits random bytes."""
    random = np.random.RandomState(0)  # its stream is frozen across numpy versions, so the digest is too
    codes = random.choice([-1.0, 1.0], size=(len(chain), WIDTH))
    embedding = np.tile(codes[0], (vocabulary_size, 1))  # any other token points at the start
    embedding[chain[:-1]] = codes[1:]
    output = np.zeros_like(embedding)
    output[chain] = codes
    weights = {"token_embd": embedding, "output": output, "output_norm": np.ones(WIDTH)}
    for layer in range(1 if form == "plain" else 2):
        for name, shape in _layer_shapes(form, layer).items():
            weights[f"blk.{layer}.{name}"] = np.ones(shape) if name.endswith("norm") else random.normal(0, 0.02, shape)
    if form == "hybrid":
        weights["blk.0.ssm_a"] = -np.ones(2)  # so that its state fades, and cannot overflow
    return weights


def _layer_shapes(form: str, layer: int) -> dict[str, tuple[int, ...]]:
    vector, square = (WIDTH,), (WIDTH, WIDTH)
    shapes: dict[str, tuple[int, ...]] = {"attn_norm": vector}
    if form != "hybrid":
        shapes["ffn_norm"] = vector
    if form == "hybrid" and layer == 0:
        shapes |= {"attn_qkv": (3 * WIDTH, WIDTH), "attn_gate": square, "ssm_out": square, "ssm_norm": (WIDTH // 2,)}
        shapes |= {"ssm_conv1d": (3 * WIDTH, 4), "ssm_alpha": (2, WIDTH), "ssm_beta": (2, WIDTH)}
        shapes |= {"ssm_dt.bias": (2,), "ssm_a": (2,)}
    else:
        shapes["attn_q"] = (2 * WIDTH, WIDTH) if form == "hybrid" else square  # the second half is a gate
        shapes |= dict.fromkeys(["attn_k", "attn_v", "attn_output"], square)
        shapes |= {} if form == "plain" else {"attn_q_norm": vector, "attn_k_norm": vector}
    shapes |= dict.fromkeys(["ffn_gate", "ffn_up", "ffn_down"], square)
    shapes |= {} if form == "plain" else {"post_attention_norm": vector}
    return shapes | ({"post_ffw_norm": vector} if form == "sliding" else {})
