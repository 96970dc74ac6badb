"""CPT as a PyTorch user would write it: packed rows, SDPA, logits only where there is a loss, and fused AdamW."""

import math
import pathlib

import numpy as np
import torch
import transformers

from ring_jax.data.batch import Batch
from ring_jax.settings.training import CPT


def _mask(segment_ids: torch.Tensor, is_context: torch.Tensor, shared_prefix: int) -> torch.Tensor:
    """The sealed DCA mask, which is causal once the context is put first."""
    position = torch.arange(segment_ids.shape[1])
    order = position - is_context * len(position)
    own = (segment_ids[:, :, None] == segment_ids[:, None]) & (order[:, None] <= order[:, :, None])
    return (own | ((position < shared_prefix) & (position <= position[:, None])))[:, None]


class Trainer:
    """Trains the up and down projections of `layers`, which is all that the memory is."""

    def __init__(self, folder: pathlib.Path, layers: range, settings: CPT, *, compiled: bool = False) -> None:
        assert settings.learning_rate
        self._model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self._model.requires_grad_(False)
        mlps = [self._model.model.layers[number].mlp for number in layers]
        self._trained = [linear.weight.requires_grad_() for mlp in mlps for linear in (mlp.up_proj, mlp.down_proj)]
        self._optimizer = torch.optim.AdamW(
            self._trained, settings.learning_rate, (0.9, 0.95), weight_decay=settings.weight_decay, fused=True
        )
        self._settings = settings
        if compiled:
            for layer in self._model.model.layers:
                layer.compile(dynamic=False)

    def loss(self, batch: Batch) -> torch.Tensor:
        """The weighted mean over the batch's targets."""
        tokens, positions, segment_ids, is_context, targets, weights = (
            torch.from_numpy(np.array(x).reshape(-1, x.shape[-1]))
            for x in (batch.tokens, batch.positions, batch.segment_ids, batch.is_context, batch.targets, batch.weights)
        )
        mask = _mask(segment_ids, is_context, batch.shared_prefix)
        hidden = self._model.model(tokens, mask, positions, use_cache=False).last_hidden_state
        wanted = weights > 0
        logits = self._model.lm_head(hidden[wanted])
        losses = torch.nn.functional.cross_entropy(logits, targets[wanted].long(), reduction="none")
        return losses @ weights[wanted] / weights.sum()

    def step(self, batch: Batch, progress: float = 0.0) -> float:
        """`progress` is the share of the schedule that has passed: a warm-up, and then a cosine."""
        settings = self._settings
        rising = max(progress / settings.warmup, 0.1)
        falling = (1 + math.cos(math.pi * max(progress - settings.warmup, 0) / (1 - settings.warmup))) / 2
        self._optimizer.param_groups[0]["lr"] = (settings.learning_rate or 0) * min(rising, falling)
        loss = sum(weight for _, weight in settings.views) * self.loss(batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self._trained, settings.max_gradient_norm)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.item()

    @torch.no_grad()
    def continues(self, tokens: list[int], cue: int) -> bool:
        """Whether greedy decoding from the first `cue` tokens writes the rest, which is so if each of them leads."""
        with torch.compiler.set_stance("force_eager"):
            logits = self._model(torch.tensor([tokens]), use_cache=False).logits[0]
        return logits[cue - 1 : -1].argmax(-1).tolist() == tokens[cue:]
