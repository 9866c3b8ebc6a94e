"""One job's bias, penalties, mask and seed, as in `runner.engines.sampling`, but on the device."""

import mlx.core as mx
import numpy as np

from runner.engines.interface import Job
from runner.engines.mlx.draws import Ask, Rule
from runner.engines.race import race


class Sampler:
    def __init__(self, job: Job, vocabulary: int) -> None:
        self._job, settings = job, job.sampling
        self._rule = Rule.of(settings, vocabulary)
        self._bias = None
        if known := {id: b for id, b in settings.logit_bias.items() if id < vocabulary}:
            bias = np.zeros(vocabulary, np.float32)
            bias[list(known)] = list(known.values())
            self._bias = mx.array(bias)
        self._penalizes = bool(
            settings.repetition_penalty != 1
            or settings.presence_penalty
            or settings.frequency_penalty
        )
        if self._penalizes:
            prompt = np.bincount(job.tokens[: job.prompt_length], minlength=vocabulary)
            self._in_prompt = mx.array(prompt) > 0
            self._counts = mx.zeros(vocabulary)
            self._counted = job.prompt_length

    def ask(self, logits: mx.array, row: int, unseen: mx.array | None = None) -> Ask:
        """For what follows the job's tokens and, if it has yet to be given that, `unseen[row]`."""
        job, scores = self._job, None
        if self._bias is not None or self._penalizes or job.next.mask is not None:
            scores = logits[row] if self._bias is None else logits[row] + self._bias
            if self._penalizes:
                self._count(None if unseen is None else unseen[row])
                scores = self._penalize(scores)
            if (mask := job.next.mask) is not None:
                # With a spare byte: unpackbits leaves its padding unwritten if it is given none.
                octets = np.append(mask.view(np.uint8), np.uint8(0))
                bits = np.unpackbits(octets, count=scores.size, bitorder="little")
                scores = mx.where(mx.array(bits), scores, -mx.inf)
        position = len(job.tokens) - job.prompt_length + (unseen is not None)
        if not self._rule.temperature:
            return Ask(self._rule, None, scores)
        return Ask(self._rule, race(job.sampling.seed, position, logits.shape[-1]), scores)

    def _count(self, unseen: mx.array | None) -> None:
        tokens = self._job.tokens
        if self._counted < len(tokens):
            self._counts = self._counts.at[mx.array(tokens[self._counted :])].add(1)
            self._counted = len(tokens)
        if unseen is not None:
            self._counts = self._counts.at[unseen].add(1)
            self._counted += 1

    def _penalize(self, scores: mx.array) -> mx.array:
        settings, in_reply = self._job.sampling, self._counts > 0
        if (penalty := settings.repetition_penalty) != 1:
            scaled = mx.where(scores > 0, scores / penalty, scores * penalty)
            scores = mx.where(self._in_prompt | in_reply, scaled, scores)
        presence = in_reply * settings.presence_penalty
        return scores - (presence + self._counts * settings.frequency_penalty)
