"""Runs a sweep. Its driver decides which trial runs next, records results, and ends the sweep."""

import math
import shutil
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from surg.engine.dotted_keys import Values
from surg.errors import StoppedError
from surg.execution.resources import MAX_WORKERS
from surg.execution.task import LATENCY, Outcome, Task, TimeLimit, TrialSource, Validation
from surg.progress import Progress, ReportProgress, console
from surg.search.cross_validation import CrossValidation
from surg.search.definition import Definition
from surg.search.mlflow_sync import BackgroundSync
from surg.search.record import Record, open_as_driver
from surg.search.strategy.confirm import (
    ConfirmationRequest,
    confirmation_failure,
    plan_confirmation,
)
from surg.search.strategy.cost_aware import BudgetLeft
from surg.search.strategy.fold_pruning import is_behind_leader
from surg.search.strategy.proposals import Proposer
from surg.search.strategy.pruning import PruningThresholds
from surg.search.trial import Rerun, Trial

MAX_FAILURES_WITHOUT_SUCCESS = 5
# A sweep stops after this many failures or, if that is more, as many as it has or wants trials.
MIN_FAILURE_LIMIT = 10
# Of the time budget, this share is kept for ending Ray and writing to MLflow, up to a limit.
CLOSING_SHARE = 0.02
MAX_CLOSING_SECONDS = 15.0


@dataclass(frozen=True, kw_only=True)
class Budget:
    """How much of a sweep to run, and with which resources. It may differ each time."""

    trials: int | None  # None: until the space is exhausted
    seconds: float | None = None
    gpu_share: float | None = None  # per worker; by default it depends on whether trials train
    concurrency: int | None = None  # by default, as many trials as there can be workers
    confirm: ConfirmationRequest | None = None  # runs after the search
    started: float = field(default_factory=time.monotonic, compare=False)

    def seconds_left(self) -> float:
        """Return how much longer trials may run."""
        if self.seconds is None:
            return math.inf
        closing = min(CLOSING_SHARE * self.seconds, MAX_CLOSING_SECONDS)
        return self.started + self.seconds - closing - time.monotonic()


class Driver:
    """The state of a running sweep: first the search, and then any confirmation.

    Ray Tune calls its methods, through `surg.execution.tuning`.
    """

    def __init__(
        self, record: Record, budget: Budget, mlflow_sync: BackgroundSync, report: ReportProgress
    ) -> None:
        self._record = record
        self._budget = budget
        self._mlflow_sync = mlflow_sync
        self._report = report
        self.precision: str | None = record.note("precision")
        self.failure: str | None = None
        self.count_workers: Callable[[], int] = lambda: 1

        earlier = record.trials()
        self._trial_limit = budget.trials or math.inf
        self._finished_count = sum(trial.uses_budget for trial in earlier)
        self._failure_count = 0
        self._running: dict[int, Trial] = {}
        self._interrupted = deque(trial for trial in earlier if not trial.is_finished)
        self._best = record.best(earlier)
        self._baseline = next(iter(earlier), None)

        self._proposer = Proposer(record.definition, earlier)
        self._pruning = PruningThresholds(record.definition, earlier)
        # One proposal is drawn ahead, so that `is_done` knows whether the space is exhausted.
        self._next_params: Values | None = None
        self._propose_ahead()

        self._confirm = budget.confirm
        self._is_confirming = False
        self._pending_reruns = deque[tuple[Trial, Values]]()
        self._rerun_count = 0
        self._start_confirmation_if_due()

    def task_source(self) -> TrialSource:
        """Return what Tune takes its tasks from: this driver, or its trials' folds."""
        folds = self._record.definition.space.folds
        return CrossValidation(self, folds, self._should_skip_folds) if folds else self

    def is_done(self) -> bool:
        """Return whether nothing is running, and nothing is left to run."""
        if self._running:
            return False
        if self._is_confirming:
            return not (self._pending_reruns or self._interrupted)
        is_exhausted = self._next_params is None and not self._interrupted
        return is_exhausted or self._finished_count >= self._trial_limit

    def remaining_trials(self) -> float:
        """Return how many trials are running, or may yet run."""
        started = len(self._running) + len(self._interrupted)
        if self._is_confirming:
            return started + len(self._pending_reruns)
        not_started = self._proposer.count_untried() + (self._next_params is not None)
        return min(started + not_started, self._trial_limit - self._finished_count)

    def give_up(self, reason: str) -> None:
        """Make the sweep stop with an error. The first reason is the one reported."""
        self.failure = self.failure or reason

    def next_task(self) -> Task | None:
        """Start the next trial and return its task, or return None if none can start now."""
        if len(self._running) >= self.remaining_trials():
            return None
        trial = self._next_trial()
        if trial is None:
            return None
        self._running[trial.number] = trial
        self._mlflow_sync.queue_trial(trial)
        definition = self._record.definition
        return Task(
            number=trial.number,
            pipeline=definition.pipeline,
            values=definition.trial_values(trial.params),
            dataset_id=definition.dataset_id,
            metric=definition.space.objective.metric,
            inputs=definition.inputs,
            edits=definition.edits,
            user_files=definition.user_files,
            diagnose=definition.space.diagnose,
            latency=any(objective.metric == LATENCY for objective in definition.space.against),
            validate_at={} if self._is_confirming else self._pruning.validation_points(),
            time_limit=self._time_limit(trial),
        )

    def _time_limit(self, trial: Trial) -> TimeLimit | None:
        """Return a trial's time limit. Only a timed, cost-aware search sets one."""
        space = self._record.definition.space
        is_needed = trial.number == 0 or self._is_confirming
        if is_needed or not space.cost_aware or self._budget.seconds is None:
            return None
        rounds = math.ceil((space.folds or 1) / self._workers_per_trial())
        # The first fold may have computed the shared stages too.
        baseline_folds = self._baseline.outcome.folds if self._baseline else []
        fold_seconds = min((fold.seconds for fold in baseline_folds), default=0.0)
        return TimeLimit(
            seconds=self._budget.seconds_left(), rounds=rounds, fold_seconds=rounds * fold_seconds
        )

    def _workers_per_trial(self) -> int:
        return max(min(self.count_workers(), self._record.definition.space.folds or 1), 1)

    def _should_skip_folds(self, number: int, so_far: Outcome) -> bool:
        """Return whether a trial stops after these folds. In a grid or a plain list, none does."""
        space = self._record.definition.space
        is_search = bool(space.params) and space.sampler != "grid" and not space.against
        if not is_search or number == 0 or self._is_confirming or self._best is None:
            return False
        return is_behind_leader(space.objective, so_far, self._best.outcome)

    def is_behind(self, number: int, validation: Validation) -> bool:
        """Return whether a running trial should stop at this validation."""
        return self._pruning.is_behind(self._running[number].params, validation)

    def finish(self, number: int, outcome: Outcome) -> None:
        """Record the outcome of a running trial. After a fatal error it stays unfinished."""
        if outcome.fatal:
            self.give_up(f"{outcome.error} Once that is fixed, the same command continues.")
            self.requeue(number)
            return
        if self.precision is None and outcome.precision:
            self.precision = outcome.precision
            self._record.set_note("precision", self.precision)
        trial = self._record.end(number, outcome, rerun=self._is_confirming)
        del self._running[number]
        self._mlflow_sync.queue_trial(trial)
        if isinstance(trial, Rerun):
            self._report_rerun(trial)
        else:
            self._update_search(trial)
            self._start_confirmation_if_due()

    def requeue(self, number: int) -> None:
        """Queue a running trial again, under its number."""
        self._interrupted.append(self._running.pop(number))

    def _next_trial(self) -> Trial | None:
        if self._interrupted:
            return self._interrupted.popleft()
        if self._pending_reruns:
            trial, fresh = self._pending_reruns.popleft()
            return self._record.begin_rerun(trial, fresh)
        if self._is_confirming:
            return None
        self._propose_ahead()
        params, self._next_params = self._next_params, None
        return None if params is None else self._record.begin(params)

    def _propose_ahead(self) -> None:
        if self._next_params is None and self._finished_count < self._trial_limit:
            left = BudgetLeft(
                trials=self._trial_limit - self._finished_count - len(self._running),
                seconds=self._budget.seconds_left() * self._workers_per_trial(),
            )
            self._next_params = self._proposer.propose(left)

    def _update_search(self, trial: Trial) -> None:
        if trial.number == 0:
            self._baseline = trial
        self._proposer.tell(trial)
        self._pruning.tell(trial)
        self._finished_count += trial.uses_budget
        if trial.outcome.error:
            self._count_failure(trial)
        elif trial.outcome.too_slow:
            console.print(f"Trial {trial.number} is dropped: it would not finish in the time left.")
        else:
            self._report_if_best(trial)
        self._propose_ahead()
        total = self._finished_count + self.remaining_trials()
        if math.isfinite(total):
            self._report("trials", self._finished_count, int(total))

    def _count_failure(self, trial: Trial) -> None:
        """Report a failed trial, and give up if too many have failed."""
        error = trial.outcome.error
        console.print(f"Trial {trial.number} failed: {error}")
        self._failure_count += 1
        if not self._finished_count and self._failure_count >= MAX_FAILURES_WITHOUT_SUCCESS:
            self.give_up(f"The first {self._failure_count} trials all failed: {error}")
        elif self._failure_count >= max(
            MIN_FAILURE_LIMIT, self._budget.trials or self._finished_count
        ):
            self.give_up(f"{self._failure_count} trials failed, the last with: {error}")

    def _report_if_best(self, trial: Trial) -> None:
        contenders = [self._best, trial] if self._best else [trial]
        if self._record.best(contenders) is trial:
            self._best = trial
            metric = self._record.definition.space.objective.metric
            console.print(f"Trial {trial.number} leads with {metric} {trial.value:.2f}")

    def _start_confirmation_if_due(self) -> None:
        if self._confirm and self.is_done() and not self.failure:
            self._interrupted.clear()  # these are beyond the number of trials now asked for
            self._pending_reruns = deque(plan_confirmation(self._record, self._confirm))
            self._rerun_count = len(self._pending_reruns)
            self._is_confirming = True

    def _report_rerun(self, rerun: Rerun) -> None:
        if rerun.outcome.error:
            console.print(f"Trial {rerun.of} failed with {rerun.fresh}: {rerun.outcome.error}")
        unfinished = int(self.remaining_trials())
        self._report("reruns", self._rerun_count - unfinished, self._rerun_count)


def run_sweep(
    name: str, definition: Definition, budget: Budget, keep_ray: ExitStack | None = None
) -> Record:
    """Run a new sweep, or continue one, until its budget is used up.

    If it has to start Ray, and `keep_ray` is given, Ray stays up until that stack closes.

    Raises:
        StoppedError: Too many trials failed, or one hit an error that would stop all others.
    """
    with (
        _sigterm_as_interrupt(),
        open_as_driver(name, definition) as record,
        Progress() as progress,
    ):
        mlflow_sync = BackgroundSync(record)
        driver = Driver(record, budget, mlflow_sync, progress)
        with ExitStack() as cleanup:
            is_interrupted = False
            try:
                if not driver.is_done():
                    _run_on_ray(record, budget, driver, progress, cleanup, keep_ray or cleanup)
            except KeyboardInterrupt:
                is_interrupted = True
                raise
            finally:
                mlflow_sync.close(hurry=is_interrupted)  # `ray job stop` allows three seconds
    if driver.failure:
        raise StoppedError(driver.failure)
    if budget.confirm and (failure := confirmation_failure(record)):
        raise StoppedError(failure)
    if record.best() is None:
        errors = [trial.outcome.error for trial in record.trials() if trial.outcome.error]
        if errors:
            raise StoppedError(f"Every trial failed, the last with: {errors[-1]}")
        if budget.seconds is not None:
            console.print(
                f"--timeout {budget.seconds:g} is too short for one trial. Its work so far is "
                "kept, and the same command continues it. To see how long a trial takes, run it "
                "with --dry-run --trials 1, and without --timeout."
            )
    return record


def _run_on_ray(
    record: Record,
    budget: Budget,
    driver: Driver,
    report: ReportProgress,
    cleanup: ExitStack,
    ray_cleanup: ExitStack,
) -> None:
    """Run the driver's trials. `cleanup` later stops the workers, and `ray_cleanup` Ray."""
    from surg.execution.cluster import connected
    from surg.search.resource_request import prepare_resource_request

    scratch = record.folder / "ray"
    cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
    request = prepare_resource_request(record.definition, budget.gpu_share, budget.concurrency)
    ray_cleanup.enter_context(connected())
    # These import Ray, which must see the environment that connecting has set.
    from surg.execution.autoscaling import NodesLateError, wait_for_nodes
    from surg.execution.pool import Pool
    from surg.execution.tuning import tune_trials

    try:
        resources = wait_for_nodes(request, budget.seconds_left())
    except NodesLateError:
        if budget.seconds_left() > 0:
            raise
        return  # the budget has ended, as it may at any other point
    seconds_left = budget.seconds_left()
    if seconds_left <= 0:
        return
    concurrency = budget.concurrency or MAX_WORKERS

    def max_trials() -> int:
        return int(
            min(concurrency, driver.remaining_trials() * (record.definition.space.folds or 1))
        )

    pool = Pool(resources, max_trials, driver.precision, scratch, report)
    cleanup.callback(pool.close)
    driver.count_workers = lambda: min(pool.slots, concurrency)
    tune_trials(driver.task_source(), pool, concurrency, seconds_left, scratch)


@contextmanager
def _sigterm_as_interrupt() -> Iterator[None]:
    """Make SIGTERM raise KeyboardInterrupt. Only the main thread can set a signal handler."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
