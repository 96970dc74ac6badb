"""The same CPT step in PyTorch: transformers' model in bfloat16, flash attention, and fused AdamW on float32 weights.

python -m benchmarks.gpu.peer BASE ROWS LENGTH cuda|cpu eager|compiled

It prints tokens a second.
"""

import sys

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.speed.timing import in_turns

_MICROBATCH_TOKENS = 8192  # Twice as many do not fit in 80 GB, uncompiled.


def tokens_per_second(
    config: transformers.PretrainedConfig, rows: int, length: int, device: str, *, compiled: bool
) -> float:
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa")
    model.requires_grad_(False)
    memory = [linear for layer in model.model.layers for linear in (layer.mlp.up_proj, layer.mlp.down_proj)]
    trained = [linear.float().weight.requires_grad_() for linear in memory]
    optimizer = torch.optim.AdamW(trained, 1e-9, (0.9, 0.95), weight_decay=0, fused=True)
    microbatches = torch.randint(config.vocab_size, (rows, length + 1), device=device).split(
        max(_MICROBATCH_TOKENS // length, 1)
    )

    def loss(hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(model.lm_head(hidden).flatten(0, 1), targets.flatten())

    head = torch.compile(loss, dynamic=False) if compiled else loss
    for layer in model.model.layers if compiled else ():
        layer.compile(dynamic=False)

    def step() -> None:
        for tokens in microbatches:
            with torch.autocast(device, torch.bfloat16), sdpa_kernel(SDPBackend.FLASH_ATTENTION):
                value = head(model.model(tokens[:, :-1], use_cache=False).last_hidden_state, tokens[:, 1:])
            (value / len(microbatches)).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        value.item()  # Waits for all of the above.

    return rows * length / in_turns({"step": step}, repeats=5)["step"].seconds


def main() -> None:
    base, rows, length, device, way = sys.argv[1:]
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("This PyTorch cannot use the GPU. Install a CUDA build of it.")
    config = transformers.AutoConfig.from_pretrained(base)
    print(tokens_per_second(config, int(rows), int(length), device, compiled=way == "compiled"))


if __name__ == "__main__":
    main()
