"""Compares a real checkpoint with transformers: its prompt, and the float32 logits of its first few layers.

    python -m benchmarks.parity HuggingFaceTB/SmolLM3-3B --layers 4

The other layers are never loaded. Take enough to have one of each kind: 4 of SmolLM3, and 6 of Gemma 3.
"""

import argparse
import json
import pathlib
import re
import tempfile

import jax
import numpy as np
import safetensors.torch
import torch
import transformers

from ring_jax.data.chat import Chat
from ring_jax.data.template import DATE
from ring_jax.decode.likelihood import logits
from ring_jax.model.base import Base
from ring_jax.model.config import Execution, Experts
from ring_jax.model.families import text_config, text_name
from ring_jax.model.weights import load_decoder
from ring_jax.platform.sharding import make_mesh

QUESTION = "Where's the Café's 1,024th door? 北京"


def write_first_layers(base: Base, layers: int, folder: pathlib.Path) -> None:
    config = {**text_config(base.json("config.json")), "num_hidden_layers": layers}
    config |= {key: config[key][:layers] for key in ("layer_types", "no_rope_layers") if config.get(key)}
    (folder / "config.json").write_text(json.dumps(config))
    wanted = {tensor.format(layer) for tensor in base.family.tensors.values() for layer in range(layers)}
    tensors: dict[str, torch.Tensor] = {}
    for path in base.weight_files:
        with safetensors.safe_open(path, "pt") as file:
            names = file.keys()
            tensors |= {text_name(name): file.get_tensor(name) for name in names if text_name(name) in wanted}
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def their_prompt(base: Base) -> list[int]:
    """With the date that ours always has, in place of today's."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(base.folder)
    template = re.sub(r"strftime_now\(.(.*?).\)", lambda call: repr(DATE.strftime(call[1])), tokenizer.chat_template)
    options = {"enable_thinking": False, "add_generation_prompt": True, "return_dict": False}
    messages = [{"role": "user", "content": QUESTION}]
    return tokenizer.apply_chat_template(messages, chat_template=template, **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("base")
    parser.add_argument("--layers", type=int, default=4)
    args = parser.parse_args()
    base = Base.find(args.base)
    prompt = Chat(base).prompt(QUESTION)
    print(f"The same prompt: {prompt == their_prompt(base)}")
    with tempfile.TemporaryDirectory() as folder, torch.no_grad(), jax.default_matmul_precision("highest"):
        write_first_layers(base, args.layers, pathlib.Path(folder))
        oracle = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        theirs = oracle(torch.tensor([prompt])).logits[0].numpy()
        del oracle
        execution = Execution(make_mesh({}, jax.devices()[:1]))
        ours = logits(load_decoder(Base.find(folder), Experts(), execution), prompt)
    print(f"Tokens: {len(prompt)}\nLargest logit: {np.abs(theirs).max():.1f}")
    print(f"Largest difference: {np.abs(ours - theirs).max():.1e}")


if __name__ == "__main__":
    main()
