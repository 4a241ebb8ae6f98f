"""llama.cpp on a Llama of the same sizes, for `language_model.py`, which runs this file in the peer's Python.

    python -m venv /tmp/llama
    CMAKE_ARGS=-DGGML_NATIVE=ON /tmp/llama/bin/pip install --no-binary llama-cpp-python llama-cpp-python gguf

It writes a random model beside `config.json`, then decodes as many tokens as each input line says.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np


def write(path: Path, config: dict[str, Any], kind: str) -> None:
    import gguf

    width, hidden, vocabulary = (config[name] for name in ("hidden_size", "intermediate_size", "vocab_size"))
    shared = width * config["num_key_value_heads"] // config["num_attention_heads"]
    writer, levels = gguf.GGUFWriter(path, "llama"), gguf.GGMLQuantizationType[kind]
    writer.add_context_length(512)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(hidden)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(vocabulary)
    writer.add_tokenizer_model("none")
    shapes = {"token_embd": (vocabulary, width), "output": (vocabulary, width), "output_norm": (width,)}
    block = {
        "attn_q": (width, width),
        "attn_k": (shared, width),
        "attn_v": (shared, width),
        "attn_output": (width, width),
    }
    block |= {"ffn_gate": (hidden, width), "ffn_up": (hidden, width), "ffn_down": (width, hidden)}
    for i in range(config["num_hidden_layers"]):
        shapes |= {f"blk.{i}.{name}": shape for name, shape in block.items()}
        shapes |= {f"blk.{i}.{name}_norm": (width,) for name in ("attn", "ffn")}
    matrices = {}
    for outs, ins in {shape for shape in shapes.values() if len(shape) == 2}:
        rows = gguf.quantize(np.random.default_rng(0).normal(0, 0.02, (61, ins)).astype(np.float32), levels)
        matrices[outs, ins] = np.resize(rows, (outs, rows.shape[1]))
    for name, shape in shapes.items():
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
        else:
            writer.add_tensor(f"{name}.weight", matrices[shape], raw_dtype=levels)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    import llama_cpp as api

    folder, kind, threads = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
    config, path = json.loads((folder / "config.json").read_text()), folder / f"{kind}.gguf"
    if not path.exists():
        write(path, config, kind)
    api.llama_backend_init()
    model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
    options = api.llama_context_default_params()
    options.n_threads = options.n_threads_batch = threads
    context, token = api.llama_init_from_model(model, options), (api.llama_token * 1)(1)
    print("ready", flush=True)
    for line in sys.stdin:
        api.llama_memory_clear(api.llama_get_memory(context), True)
        for _ in range(int(line)):
            if api.llama_decode(context, api.llama_batch_get_one(token, 1)):
                raise RuntimeError("llama_decode failed")
            token[0] = int(
                np.ctypeslib.as_array(api.llama_get_logits(context), [config["vocab_size"]]).argmax()
            )
        print("done", flush=True)


if __name__ == "__main__":
    main()
