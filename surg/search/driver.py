"""A sweep's driver: it keeps the record, and decides what runs next and when to stop."""

import os
import shutil
import signal
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from surg.engine.dotted_keys import Values
from surg.errors import StoppedError
from surg.execution.task import LATENCY, Outcome, Task
from surg.progress import Progress, ReportProgress, console
from surg.search.definition import Definition
from surg.search.mlflow_sync import BackgroundSync
from surg.search.record import Record, drive_sweep
from surg.search.strategy.confirm import Confirm, plan_confirmation
from surg.search.strategy.proposals import Proposer
from surg.search.strategy.pruning import PruningThresholds
from surg.search.trial import Rerun, Trial

FIRST_FAILURES_THAT_STOP = 5
LEAST_FAILURE_CAP = 10
MOST_REQUEUES = 3


@dataclass(frozen=True, kw_only=True)
class Budget:
    trials: int | None  # None: until the space is exhausted
    seconds: float | None = None
    gpu_share: float | None = None  # of each worker; by default, by how light the trials are
    concurrency: int | None = None  # by default, as many trials as there can be workers
    confirm: Confirm | None = None  # once the trials are done


class Driver:
    def __init__(
        self, record: Record, budget: Budget, mirror: BackgroundSync, report: ReportProgress
    ) -> None:
        self._record, self._mirror, self._report = record, mirror, report
        earlier = record.trials()
        self._wanted = budget.trials or float("inf")
        self._deadline = time.monotonic() + (
            float("inf") if budget.seconds is None else budget.seconds
        )
        self._proposer = Proposer(record.definition, earlier)
        self._pruner = PruningThresholds(record.definition, earlier)
        self._confirm = budget.confirm
        self._reruns: deque[tuple[Trial, Values]] | None = None  # None while the search goes on
        self._rerun_count = 0
        self._interrupted = deque(trial for trial in earlier if not trial.is_over)
        self._running: dict[int, Trial] = {}
        self._finished = sum(trial.uses_budget for trial in earlier)
        self._failures, self._requeues = 0, Counter[int]()
        self._best = record.best(earlier)
        self._upcoming = None if self._finished >= self._wanted else self._proposer.propose()
        self.precision: str | None = record.note("precision")
        self.concurrency = 1
        self.failure: str | None = None
        self._confirm_if_due()

    def is_done(self) -> bool:
        if self._reruns is not None:
            return not (self._running or self._reruns or self._interrupted)
        nothing_left = self._upcoming is None and not self._interrupted
        return not self._running and (self._finished >= self._wanted or nothing_left)

    def _confirm_if_due(self) -> None:
        if self._confirm and self.is_done() and not self.failure:
            self._interrupted.clear()  # trials beyond the number that is now asked for
            self._reruns = deque(plan_confirmation(self._record, self._confirm))
            self._rerun_count = len(self._reruns)

    def should_stop(self) -> bool:
        return self.failure is not None or time.monotonic() > self._deadline

    def give_up(self, reason: str) -> None:
        self.failure = self.failure or reason

    def next_task(self) -> Task | None:
        searching = self._reruns is None
        room = min(self.concurrency, self._wanted - self._finished if searching else float("inf"))
        if len(self._running) >= room or self.should_stop():
            return None
        if self._interrupted:
            trial = self._interrupted.popleft()
        elif self._reruns:
            trial = self._record.begin_rerun(*self._reruns.popleft())
        elif searching and (params := self._take_proposal()) is not None:
            trial = self._record.begin(params)
        else:
            return None
        self._running[trial.number] = trial
        self._mirror.show(trial)
        definition = self._record.definition
        return Task(
            number=trial.number,
            pipeline=definition.pipeline,
            values=definition.trial_values(trial.params),
            dataset_id=definition.dataset_id,
            metric=definition.space.objective.metric,
            inputs=definition.inputs,
            edits=definition.edits,
            diagnose=definition.space.diagnose,
            latency=any(objective.metric == LATENCY for objective in definition.space.against),
            bars=self._pruner.bars(trial.params) if searching else {},
        )

    def _take_proposal(self) -> dict[str, object] | None:
        params, self._upcoming = self._upcoming, None
        return self._proposer.propose() if params is None else params

    def finish(self, number: int, outcome: Outcome) -> None:
        if outcome.fatal:
            self.give_up(f"{outcome.error} Once that is mended, the same command continues.")
            self._interrupted.append(self._running.pop(number))
            return
        if self.precision is None and outcome.precision:
            self.precision = outcome.precision
            self._record.set_note("precision", self.precision)
        trial = self._record.end(number, outcome, rerun=self._reruns is not None)
        del self._running[number]
        self._mirror.show(trial)
        if isinstance(trial, Rerun):
            self._tell_of_rerun(trial)
        else:
            self._learn(trial)
            self._confirm_if_due()

    def _tell_of_rerun(self, rerun: Rerun) -> None:
        if rerun.outcome.error:
            console.print(f"Trial {rerun.of} failed with {rerun.fresh}: {rerun.outcome.error}")
        left = len(self._reruns or ()) + len(self._running) + len(self._interrupted)
        self._report("reruns", self._rerun_count - left, self._rerun_count)

    def _learn(self, trial: Trial) -> None:
        self._proposer.learn(trial)
        self._pruner.learn(trial)
        self._finished += trial.uses_budget
        if trial.outcome.error:
            self._count_failure(trial)
        else:
            self._tell_if_best(trial)
        if self._finished < self._wanted and self._upcoming is None:
            self._upcoming = self._proposer.propose()
        if self._wanted < float("inf"):
            self._report("trials", self._finished, int(self._wanted))

    def requeue(self, number: int) -> None:
        """Tune lost the trial's own actor, or stopped it."""
        self._requeues[number] += not self.should_stop()
        if self._requeues[number] > MOST_REQUEUES:
            self.give_up(f"Ray lost trial {number} {self._requeues[number]} times.")
        self._interrupted.append(self._running.pop(number))

    def _count_failure(self, trial: Trial) -> None:
        console.print(f"Trial {trial.number} failed: {trial.outcome.error}")
        self._failures += 1
        if not self._finished and self._failures >= FIRST_FAILURES_THAT_STOP:
            self.give_up(f"The first {self._failures} trials all failed: {trial.outcome.error}")
        elif self._failures >= max(LEAST_FAILURE_CAP, self._wanted):
            self.give_up(f"{self._failures} trials failed, the last with: {trial.outcome.error}")

    def _tell_if_best(self, trial: Trial) -> None:
        if self._record.best([self._best, trial] if self._best else [trial]) is trial:
            self._best = trial
            metric = self._record.definition.space.objective.metric
            console.print(f"Trial {trial.number} leads with {metric} {trial.value:.2f}")


def run_sweep(
    name: str, definition: Definition, budget: Budget, keep_ray: ExitStack | None = None
) -> Record:
    """Run a new sweep, or continue one, until it has its trials.

    If it has to start Ray, and `keep_ray` is given, Ray lasts until that stack closes.
    """
    with ExitStack() as stack:
        stack.enter_context(_terminate_as_interrupt())
        record = stack.enter_context(drive_sweep(name, definition))
        progress = stack.enter_context(Progress())
        mirror = BackgroundSync(record)
        driver = Driver(record, budget, mirror, progress)
        with ExitStack() as cluster:
            try:
                if not driver.is_done():
                    _run_on_ray(record, budget, driver, progress, cluster, keep_ray or cluster)
            except KeyboardInterrupt:
                mirror.close(hurry=True)  # `ray job stop` allows three seconds
                raise
            except BaseException:
                mirror.close()
                raise
            mirror.close()
    if driver.failure:
        raise StoppedError(driver.failure)
    if record.best() is None and (failed := [t for t in record.trials() if t.outcome.error]):
        raise StoppedError(f"Every trial failed, the last with: {failed[-1].outcome.error}")
    return record


def _run_on_ray(
    record: Record,
    budget: Budget,
    driver: Driver,
    report: ReportProgress,
    stack: ExitStack,
    ray: ExitStack,
) -> None:
    from surg.execution.cluster import connected
    from surg.search.resources import prepare_resource_request

    scratch = record.folder / "ray"
    stack.callback(shutil.rmtree, scratch, ignore_errors=True)
    demand = prepare_resource_request(record.definition, budget.gpu_share, budget.concurrency)
    ray.enter_context(connected())
    from surg.execution.pool import Pool
    from surg.execution.tuning import tune_trials

    pool = Pool(demand, driver.precision, scratch, report, driver.give_up)
    driver.concurrency = pool.concurrency
    os.environ["TUNE_MAX_PENDING_TRIALS_PG"] = str(pool.concurrency)
    stack.callback(pool.close)
    tune_trials(driver, pool.broker, scratch)


@contextmanager
def _terminate_as_interrupt() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)
