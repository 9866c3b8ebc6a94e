"""When a draft model or a head runs, for which requests, and for how many tokens.

Times are counted in steps without draft tokens. Each round of drafting is credited with the steps
that it is expected to save, less its own time, and drafting pauses when the balance is spent. A
pause earns a hundredth of its time for another try, which bounds what a bad draft can cost.
"""

import logging
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from runner.engines.interface import CacheFull, Capabilities, Draft, DraftRow, EngineRequest
from runner.engines.sampling import MIN_TEMPERATURE, SamplingError
from runner.scheduler.cost_model import CostModel
from runner.scheduler.draft_sampler import DraftSampler
from runner.scheduler.planner import Planner, Slot
from runner.scheduler.proposers import MAX_DRAFT_LENGTH, Calibration, DraftProposer, Proposer

log = logging.getLogger(__name__)

_FIRST_BALANCE = 4.0  # it also pays for learning what each draft length costs
_MAX_BALANCE, _TRIAL_BALANCE = 2.0, 1.0
_MAX_LOSS = 1.5  # in one round; a greater one is likely another program's doing
_TRIAL_SHARE = 0.01
_FIRST_GAIN, _MAX_GAIN, _GAIN_RATE = 0.2, 0.6, 0.05
_SMALL_BACKLOG = 32  # tokens that the first pass of a round takes along
_CATCH_UP_STEPS, _CATCH_UP_SECONDS = 4, 0.1  # the longer of these is the pause that it may cause
_FIRST_CATCH_UP = 128  # tokens that are computed in any case, to learn their cost
_FIRST_REPLY, _REPLY_RATE = 256.0, 0.25
_GROWTH = 4  # a reply is expected to go on for at most so many times its length
_MIN_CHANCE = 0.15  # that a further token is reached and accepted
_LOOKAHEAD = 7  # passes, since a larger batch may have a faster kernel


@dataclass
class _Account:
    """Of steps with about one number of streams."""

    balance: float = _FIRST_BALANCE
    gain: float = _FIRST_GAIN  # the share of the time that drafting saves
    passes: deque[float] = field(default_factory=lambda: deque(maxlen=5))  # their seconds


class _Round(NamedTuple):
    account: _Account
    worth: float  # what its step's tokens would cost without it
    spent: float


class Drafter:
    def __init__(
        self,
        draft: Draft,
        capabilities: Capabilities,
        planner: Planner,
        costs: CostModel,
        clock: Callable[[], float],
    ) -> None:
        self.seconds = 0.0  # in all
        self._draft, self._capabilities = draft, capabilities
        self._planner, self._costs, self._clock = planner, costs, clock
        self._accounts: defaultdict[int, _Account] = defaultdict(_Account)
        self._calibrations = Calibration(), Calibration()  # for sampled and for greedy replies
        self._samplers: dict[Slot, DraftSampler] = {}
        self._step = self._token_seconds = 0.0  # 0 until they are measured
        self._credit = 0.0  # seconds towards the next try
        self._on_trial: Slot | None = None
        self._prepaid: Slot | None = None  # its catching up is not charged to a round
        self._unsettled: _Round | None = None
        self._reply = _FIRST_REPLY  # the usual number of a reply's tokens that are not copied

    def proposer(self, request: EngineRequest, lookup: Proposer) -> Proposer:
        greedy = request.sampling.temperature < MIN_TEMPERATURE
        return DraftProposer(lookup, self._calibrations[greedy])

    def release(self, slot: Slot) -> None:
        self._draft.release(slot.cached.id)
        self._samplers.pop(slot, None)
        if slot.request.next.done and (proposer := _proposer(slot)).written:
            self._reply += _REPLY_RATE * (proposer.novel - self._reply)
        if slot is self._on_trial:
            self._on_trial = self._prepaid = None

    def wanted(self, batch: list[Slot]) -> dict[Slot, int]:
        """The requests that are worth drafting for, with their backlogs. Ask once for each step."""
        if any(slot.prefilling for slot in batch) or not self._planner.can_draft(batch):
            return {}
        self._step, account, backlogs = self._costs.baseline, self._account(batch), {}
        for slot in batch:
            slot.proposer.update(slot.request.tokens)
            has_room = slot.request.limit > len(slot.request.tokens) + 1
            if slot.pending <= 1 and has_room and not _proposer(slot).copying:
                backlogs[slot] = self._draft.backlog(slot.cached.id, slot.request)
        backlogs = {slot: backlog for slot, backlog in backlogs.items() if backlog}
        wanted = {
            slot: backlog
            for slot, backlog in backlogs.items()
            if self._pays(batch, slot, backlog, self._tokens_to_come(slot))
        }
        if backlogs and not wanted:
            self._credit += _TRIAL_SHARE * self._step
            slot = min(backlogs, key=backlogs.__getitem__)
            price = _TRIAL_BALANCE - min(account.balance, 0) + backlogs[slot] * self._token_cost
            if self._credit >= price * self._step:
                self._credit = min(self._credit - price * self._step, _MAX_BALANCE * self._step)
                self._on_trial = self._prepaid = slot
                account.balance = max(account.balance, _TRIAL_BALANCE)
        return wanted

    def draft(self, batch: list[Slot]) -> None:
        """Give draft tokens to the proposers of the next step's requests."""
        self._unsettled = None
        if not (backlogs := self.wanted(batch)):
            return
        with self._working(batch):
            seconds = max(_CATCH_UP_SECONDS, _CATCH_UP_STEPS * self._step)
            budget = _FIRST_CATCH_UP
            if self._token_seconds:
                budget = max(_SMALL_BACKLOG, int(seconds / self._token_seconds))
            small = min(_SMALL_BACKLOG, self._draft.batch_size // len(backlogs))
            ready = []
            for slot, backlog in backlogs.items():
                most = 1 if slot is self._prepaid else small
                if backlog > most and budget:
                    self._catch_up(slot, count := min(backlog - 1, budget))
                    backlog, budget = backlog - count, budget - count
                if backlog <= most:
                    ready.append(slot)
            if self._prepaid in ready:
                self._prepaid = None
            if ready:
                self._round(batch, ready)

    def settle(self, seconds: float | None) -> None:
        """Take the time of the step that followed `draft`, or None if it had no draft tokens."""
        if self._unsettled:
            (account, worth, spent), self._unsettled = self._unsettled, None
            cost = 1 if seconds is None else seconds / self._step
            saved = max(worth - cost - spent, -_MAX_LOSS)
            account.balance = min(account.balance + saved, max(account.balance, _MAX_BALANCE))
            account.gain += _GAIN_RATE * (saved / worth - account.gain)
            if account.balance <= 0:
                self._on_trial = None

    def follow(self, batch: list[Slot]) -> None:
        """A head reads the model's hidden states, which are kept only for the latest tokens."""
        for slot in batch if self._draft.needs_states else ():
            backlog, request = self._draft.backlog(slot.cached.id, slot.request), slot.request
            to_come = min(request.limit - len(request.tokens), self._reply)
            whole = backlog + slot.pending
            if backlog > _SMALL_BACKLOG and self._pays(batch, slot, whole, to_come):
                with self._working(batch):
                    self._catch_up(slot, backlog - 1)

    def _account(self, batch: list[Slot]) -> _Account:
        return self._accounts[len(batch).bit_length()]

    @property
    def _token_cost(self) -> float:
        return self._token_seconds / self._step if self._step else 0

    def _pays(self, batch: list[Slot], slot: Slot, backlog: int, to_come: float) -> bool:
        account = self._account(batch)
        if account.balance <= 0:
            return False
        free = backlog <= _SMALL_BACKLOG or slot is self._on_trial or not self._token_cost
        return free or account.gain * to_come / len(batch) > backlog * self._token_cost

    def _tokens_to_come(self, slot: Slot) -> float:
        """A guess at those that the draft will help with. Prompt lookup serves the copied ones."""
        proposer, request = _proposer(slot), slot.request
        return min(
            request.limit - len(request.tokens),
            _GROWTH * proposer.novel**2 / max(proposer.written, 1),
            max(self._reply - proposer.novel, proposer.novel),
        )

    @contextmanager
    def _working(self, batch: list[Slot]) -> Iterator[None]:
        """No reply fails for its draft."""
        began = self._clock()
        try:
            yield
        except Exception as error:
            if not isinstance(error, CacheFull):
                log.warning("drafting is paused, since the draft failed: %s", error)
            self._account(batch).balance = 0
            for slot in batch:
                self._draft.release(slot.cached.id, keep=False)
        self.seconds += self._clock() - began

    def _catch_up(self, slot: Slot, count: int) -> None:
        began = self._clock()
        self._draft.catch_up(slot.cached.id, slot.request, count)
        if count >= _SMALL_BACKLOG // 2:
            seconds = (self._clock() - began) / count
            self._token_seconds = (seconds + (self._token_seconds or seconds)) / 2

    def _round(self, batch: list[Slot], slots: list[Slot]) -> None:
        account = self._account(batch)
        plain_tokens, plain_cost = self._planner.outlook(batch)
        began = now = self._clock()
        while slots:
            rows = [DraftRow(s.cached.id, s.request, _proposer(s).drafted) for s in slots]
            logits = zip(slots, self._draft.predict(rows), strict=True)
            slots = [slot for slot, row in logits if self._extend(slot, row)]
            before, now = now, self._clock()
            account.passes.append(now - before)
            slots = self._worth_another_pass(batch, slots)
        worth = self._planner.outlook(batch)[0] * plain_cost / plain_tokens
        self._unsettled = _Round(account, worth, (now - began) / self._step)

    def _extend(self, slot: Slot, logits: NDArray[np.float32]) -> bool:
        if slot not in self._samplers:
            self._samplers[slot] = DraftSampler(slot.request, self._capabilities.vocabulary)
        proposer = _proposer(slot)
        try:
            proposer.extend(*self._samplers[slot].sample(logits, len(proposer.drafted)))
        except SamplingError:
            return False
        return True

    def _worth_another_pass(self, batch: list[Slot], slots: list[Slot]) -> list[Slot]:
        slots = [slot for slot in slots if self._may_go_on(batch, slot)]
        account, streams = self._account(batch), len(batch)
        rate = streams / (1 - min(max(account.gain, 0), _MAX_GAIN))  # tokens for a step's time
        drafted = sum(len(_proposer(slot).drafted) for slot in batch)
        pass_cost = median(account.passes) / self._step

        def surplus(passes: int) -> float:
            tokens = sum(_proposer(slot).expected(passes * (slot in slots)) for slot in batch)
            cost = self._costs.draft_cost(streams, drafted + passes * len(slots)) - 1
            return tokens - rate * (cost + passes * pass_cost)

        room = (self._capabilities.max_draft_tokens - drafted) // max(len(slots), 1)
        now = max(surplus(0), 0)  # what has been drafted need not be verified
        return slots if any(surplus(n + 1) > now for n in range(min(room, _LOOKAHEAD))) else []

    def _may_go_on(self, batch: list[Slot], slot: Slot) -> bool:
        proposer = _proposer(slot)
        longest = (len(batch) == 1 and self._capabilities.rollback) or MAX_DRAFT_LENGTH
        usable = len(proposer.drafted) <= min(longest - 1, self._planner.draft_limit(batch, slot))
        return usable and proposer.expected(1) - proposer.expected() >= _MIN_CHANCE


def _proposer(slot: Slot) -> DraftProposer:
    return cast(DraftProposer, slot.proposer)
