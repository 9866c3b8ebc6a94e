"""One loaded model's busy loop: takes requests from any thread, steps, and sends their updates."""

import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from runner.engines.interface import Engine, Logprobs
from runner.generation import sampling
from runner.generation.embedding import EmbeddingRequest
from runner.generation.failures import failure_of
from runner.generation.input_processor import InputProcessor
from runner.generation.jobs import PrefillJob
from runner.generation.model import LoadedModel
from runner.generation.request_state import RequestState
from runner.models.profile import Profile
from runner.scheduler.scheduler import Scheduler
from runner.scheduler.tiers.blocks import CacheKey
from runner.scheduler.tiers.store import CacheStore
from tutti_proto import cluster_pb2
from tutti_proto import generation_pb2 as pb
from tutti_proto.revisions import REVISION

OutputSink = Callable[[list[pb.Update]], None]
# Brings a prompt's cache into the store, unless the future, which is its cancellation, ends first.
CacheFetcher = Callable[[pb.Request, RequestState, Future[None]], None]

# Seconds; faster steps share a message. On a CPU, each message stops all of the compute threads.
_FLUSH_INTERVAL, _CPU_FLUSH_INTERVAL = 0.01, 0.05
_MIN_WAITING = 4  # the waiting queue is half of the slots, and at least this
_MAX_RENDERS = 64
# A step retakes the GIL after each native call, and would wait 5 ms each time for an input thread.
_SWITCH_INTERVAL = 0.0002
_HALF_LIFE = 3.0  # seconds of work after which a speed's observation counts for half
# The last few tokens of a cached prompt would show a decoding step's speed.
_MIN_TIMED_PREFILL = 16


@dataclass(eq=False)
class _Submission:
    sink: OutputSink
    id: int
    renders: bool
    waiting: bool | None = None  # as the coordinator was last told
    cancelled: bool = False
    cancellation: Future[None] = field(default_factory=Future)


class _Speed:
    """A moving average of tokens a second."""

    def __init__(self) -> None:
        self._tokens = self._seconds = self.per_second = 0.0

    def observe(self, tokens: int, seconds: float) -> None:
        keep = 0.5 ** (seconds / _HALF_LIFE)
        self._tokens = self._tokens * keep + tokens
        self._seconds = self._seconds * keep + seconds
        if self._seconds:
            self.per_second = self._tokens / self._seconds


class EngineCore:
    """`run` belongs to the engine's thread. All else may be used from any."""

    def __init__(self, engine: Engine, profile: Profile, store: CacheStore | None = None) -> None:
        self.draining = False
        self.threads: int | None = None  # set it to compute on fewer threads than at load
        self._engine = engine
        self._scheduler = Scheduler(engine, store=store)
        self._model = LoadedModel(engine, profile)
        self._inputs = InputProcessor(self._model)
        self._capacity = engine.slots + max(_MIN_WAITING, engine.slots // 2)
        # One for each request if need be, so that slow schemas or prompts hold up no other.
        self._input_threads = ThreadPoolExecutor(self._capacity + _MAX_RENDERS, "input")

        self._changed = threading.Condition()  # guards the next five
        self._submitted: dict[tuple[OutputSink, int], _Submission] = {}
        self._prepared: dict[_Submission, RequestState | EmbeddingRequest] = {}
        self._calls: list[Callable[[], object]] = []  # to be made between steps
        self._pending = False  # the engine's thread has something to pick up
        self._stopped = False

        self._generations: dict[_Submission, RequestState] = {}
        self._jobs: list[PrefillJob] = []
        self._embeddings: deque[tuple[_Submission, EmbeddingRequest]] = deque()
        self._flush_at = 0.0
        self._flush_interval = _CPU_FLUSH_INTERVAL if engine.device == "CPU" else _FLUSH_INTERVAL
        self._steps = self._backlog = 0
        self._slotless = 0  # how many requests the scheduler has kept waiting
        self._threads: int | None = None
        self._prefill, self._decode = _Speed(), _Speed()

    def describe(self, hello: cluster_pb2.WorkerHello) -> None:
        """Add what requests may ask for, and what applies where they say nothing."""
        profile, defaults = self._model.profile, hello.defaults
        hello.revision, hello.model.infills = REVISION, self._model.infill.supported
        defaults.template = profile.template if profile.renderer == "template" else ""
        defaults.bos = profile.template_tokens.get("bos_token", "")
        defaults.eos = profile.template_tokens.get("eos_token", "")
        defaults.system, defaults.stop[:] = profile.system, profile.stop
        if profile.max_tokens:
            defaults.max_tokens = profile.max_tokens
        defaults.sampling.CopyFrom(sampling.resolve(pb.Sampling(), profile.sampling))
        defaults.sampling.ClearField("seed")

    def submit(
        self, request: pb.Request, sink: OutputSink, fetch: CacheFetcher | None = None
    ) -> None:
        submission = _Submission(sink, request.id, request.task == pb.TASK_RENDER)
        with self._changed:
            self.cancel(sink, request.id)
            alike = sum(other.renders == submission.renders for other in self._submitted.values())
            capacity = _MAX_RENDERS if submission.renders else self._capacity
            if alike < capacity and not (self.draining or self._stopped):
                self._submitted[sink, request.id] = submission
                self._input_threads.submit(self._prepare, submission, request, fetch)
                return
        sink([pb.Update(id=request.id, busy=pb.Busy())])

    def cancel(self, sink: OutputSink, request_id: int) -> None:
        with self._changed:
            if submission := self._submitted.pop((sink, request_id), None):
                submission.cancelled = True
                submission.cancellation.set_result(None)
                self._prepared.pop(submission, None)
                self._wake()

    def cancel_all(self, sink: OutputSink) -> None:
        with self._changed:
            for owner, request_id in list(self._submitted):
                if owner == sink:
                    self.cancel(sink, request_id)

    def start(self, job: PrefillJob) -> Future[list[Logprobs]]:
        def add() -> None:
            self._jobs = [*self._jobs, job]  # a new list, since `load` may be reading the old one
            self._scheduler.add(job)

        self._call(add)
        return job.result

    def cached_length(self, key: CacheKey) -> Future[int]:
        """How much of a prompt would be reused, from any tier."""
        length: Future[int] = Future()
        self._call(lambda: length.set_result(self._scheduler.cached_length(key)))
        return length

    def save_prefix(self, key: CacheKey) -> Future[None]:
        """Done when the store has what the device holds of this text."""
        saved: Future[None] = Future()

        def save() -> None:
            self._scheduler.save_prefix(key).add_done_callback(lambda _: saved.set_result(None))

        self._call(save)
        return saved

    def load(self) -> cluster_pb2.Load:
        with self._changed:
            taken = sum(not submission.renders for submission in self._submitted.values())
            taken += (jobs := sum(job.in_load for job in self._jobs))
            started = max(len(self._generations) + jobs - self._slotless, 0)
            running = min(started, self._engine.slots) + len(self._embeddings)
            prepared = self._prepared.values()
            queued = sum(len(work.tokens) for work in prepared if isinstance(work, RequestState))
            if not (running or self._jobs):
                self._steps += 1  # an idle engine has not stalled, however long inputs take
        return cluster_pb2.Load(
            running=running,
            waiting=max(0, taken - running),
            prefill_backlog=self._backlog + queued,
            prefill_speed=self._prefill.per_second,
            decode_speed=self._decode.per_second,
            steps=self._steps,
            draining=self.draining,
        )

    def stop(self) -> None:
        """End `run`, once the caches are saved. Replies are left for coordinators to move."""
        with self._changed:
            self._stopped = True
            self._wake()

    def run(self) -> None:
        sys.setswitchinterval(_SWITCH_INTERVAL)
        try:
            while not self._stopped:
                if self._pending or self._idle:
                    self._pick_up()
                if (threads := self.threads) and threads != self._threads:
                    self._engine.set_threads(threads)
                    self._threads = threads
                if self._generations or self._jobs:
                    self._step()
                if self._embeddings:
                    self._embed()
                if self._scheduler.save_due == 0:
                    self._scheduler.save_step()
            self._scheduler.save_all()
        finally:
            self.stop()
            self._input_threads.shutdown(cancel_futures=True)

    @property
    def _idle(self) -> bool:
        return not (self._generations or self._jobs or self._embeddings)

    def _call(self, function: Callable[[], object]) -> None:
        with self._changed:
            self._calls.append(function)
            self._wake()

    def _wake(self) -> None:
        self._pending = True
        self._changed.notify()

    def _prepare(
        self, submission: _Submission, request: pb.Request, fetch: CacheFetcher | None
    ) -> None:
        if submission.cancelled:
            return
        work: RequestState | EmbeddingRequest | None = None
        updates = []
        try:
            if request.task == pb.TASK_RENDER:
                updates = [pb.Update(id=request.id, rendered=self._inputs.render(request))]
            elif request.task == pb.TASK_EMBED:
                work = self._inputs.embedding(request)
            elif request.task == pb.TASK_RERANK:
                work = self._inputs.reranking(request)
            else:
                accepted, state = self._inputs.generation(request)
                updates = [pb.Update(id=request.id, accepted=accepted), *state.take_updates()]
                work = None if state.next.done else state
                if fetch and work and request.HasField("cache_peer") and not state.unscored:
                    updates[0].waiting = submission.waiting = True
                    submission.sink(updates)  # so that the reply can move meanwhile
                    updates = []
                    fetch(request, state, submission.cancellation)
        except BaseException as error:  # a Rust panic too, or the request would never be answered
            updates = [pb.Update(id=request.id, failure=failure_of(error))]
        with self._changed:
            if submission.cancelled:
                return
            if work:
                self._prepared[submission] = work
            else:
                self._release(submission)
            if updates:
                submission.sink(updates)
            self._wake()

    def _release(self, submission: _Submission) -> None:
        """Done before a request's end is sent, so that the next one finds room."""
        with self._changed:
            if not submission.cancelled:
                del self._submitted[submission.sink, submission.id]

    def _pick_up(self) -> None:
        with self._changed:
            if self._idle:
                self._backlog = 0
                self._changed.wait_for(lambda: self._pending, self._scheduler.save_due)
            self._pending = False
            calls, self._calls = self._calls, []
            dropped = [self._generations.pop(s) for s in list(self._generations) if s.cancelled]
            added = []
            for submission, work in self._prepared.items():
                if isinstance(work, RequestState):
                    self._generations[submission] = work
                    added.append(work)
                else:
                    self._embeddings.append((submission, work))
            self._prepared.clear()
            if not self._generations:
                self._slotless = 0
        for state in dropped:
            self._scheduler.drop(state)
        if added:
            self._flush()  # the next step may be a long one
        for state in added:
            self._scheduler.add(state)
        for call in calls:
            call()
        self._backlog = self._scheduler.prefill_backlog

    def _step(self) -> None:
        # One reply stands for all: a step may give it several tokens, drafted or forced.
        first = next(iter(self._generations.values()), None)
        watched = first.tokens if first else next((j.tokens for j in self._jobs if j.timed), [])
        began, before = time.perf_counter(), len(watched)
        report = self._scheduler.step()
        now = time.perf_counter()
        self._steps += 1
        if self._jobs:
            self._drop_ended_jobs()
        self._backlog = self._scheduler.prefill_backlog
        if watched and report.prefilled:
            telling = report.prefilled >= _MIN_TIMED_PREFILL or self._backlog
            if telling or not self._prefill.per_second:
                self._prefill.observe(report.prefilled, now - began)
        elif watched and report.decoded:
            self._decode.observe(max(1, len(watched) - before), now - began)
        due = now >= self._flush_at or report.prefilled
        if due or any(state.urgent for state in self._generations.values()):
            self._flush()
        self._report_waiting()

    def _report_waiting(self) -> None:
        """While all have slots nothing is said, which the coordinator takes to mean just that."""
        slotless = set(self._scheduler.waiting)
        self._slotless = sum(state in slotless for state in self._generations.values())
        changed = [
            (submission, state in slotless)
            for submission, state in self._generations.items()
            if (slotless or submission.waiting) and submission.waiting != (state in slotless)
        ]
        if changed:
            self._flush()
        for submission, waiting in changed:
            submission.waiting = waiting
            if submission in self._generations and not submission.cancelled:
                submission.sink([pb.Update(id=submission.id, waiting=waiting)])

    def _drop_ended_jobs(self) -> None:
        ended = [job for job in self._jobs if job.result.done()]
        self._jobs = [job for job in self._jobs if job not in ended]
        for job in ended:
            self._scheduler.drop(job)

    def _flush(self) -> None:
        self._flush_at = time.perf_counter() + self._flush_interval
        batches: dict[OutputSink, list[pb.Update]] = {}
        for submission, state in list(self._generations.items()):
            if not submission.cancelled and (updates := state.take_updates()):
                batches.setdefault(submission.sink, []).extend(updates)
            if state.next.done:
                self._scheduler.drop(state)
                del self._generations[submission]
                self._release(submission)
        for sink, updates in batches.items():
            sink(updates)

    def _embed(self) -> None:
        submission, embedding = self._embeddings[0]
        answer = None
        if not submission.cancelled:
            began, before = time.perf_counter(), embedding.backlog
            answer = embedding.step(self._engine)
            self._prefill.observe(before - embedding.backlog, time.perf_counter() - began)
            self._steps += 1
        if answer or submission.cancelled:
            self._embeddings.popleft()
            self._release(submission)
        else:
            self._embeddings.rotate(-1)
        self._backlog = sum(other.backlog for _, other in self._embeddings)
        if answer:
            submission.sink([answer])
