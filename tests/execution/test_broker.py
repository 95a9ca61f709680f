import asyncio

import pytest

from surg.execution.broker import Broker
from surg.execution.task import Outcome, Task, Validation


def make_task(number, lr=0):
    values = {"seed": 0, "base.lr": lr, "fuse.top_k": number}
    return Task(number=number, pipeline="", values=values, dataset_id="", metric="")


def step(broker, task):
    """Start what a trial's actor does: steps, until one returns a validation or an outcome."""

    async def until_an_event():
        while (event := await broker.step(str(task.number), task)) is None:
            pass
        return event

    return asyncio.create_task(until_an_event())


async def let_tasks_run():
    for _ in range(10):
        await asyncio.sleep(0)


def test_a_trial_goes_to_the_worker_that_holds_its_features():
    async def scenario():
        broker = Broker("float32", idle_seconds=60)
        worker_of = {}  # by trial number

        async def work(worker):
            outcome = None
            while assigned := await broker.exchange(worker, "bfloat16", outcome):
                assert assigned.precision == "float32"  # the sweep's, whatever this worker has
                worker_of[assigned.number] = worker
                outcome = Outcome()
                await let_tasks_run()

        workers = [asyncio.create_task(work(worker)) for worker in range(3)]
        await let_tasks_run()
        await asyncio.gather(*(step(broker, make_task(number, number)) for number in range(3)))
        for number, lr in enumerate([2, 0, 1, 1], 3):
            await step(broker, make_task(number, lr))
        broker.limit_single_workers(0)
        await asyncio.gather(*workers)
        return worker_of

    worker_of = asyncio.run(scenario())
    assert len({worker_of[0], worker_of[1], worker_of[2]}) == 3
    assert [worker_of[n] for n in (3, 4, 5, 6)] == [worker_of[n] for n in (2, 0, 1, 1)]


def test_a_trial_asks_for_no_worker_until_its_shared_stage_ends(monkeypatch):
    monkeypatch.setattr("surg.execution.broker.FIRST_WAIT_SECONDS", 0.01)

    async def scenario():
        broker = Broker(None, idle_seconds=0.2)
        first, second = step(broker, make_task(0)), step(broker, make_task(1))
        await broker.exchange(0, "float32", None)
        broker.start_stage(0, "base")
        await broker.exchange(1, "float32", None)
        waiting = Outcome(waiting_for="base", seconds=1)
        assert await broker.exchange(1, "float32", waiting) is None, "the idle worker is released"
        assert (broker.workload().single_tasks, broker.workload().waiting_trials) == (1, 1)
        broker.end_stage(0)
        await broker.exchange(2, "float32", None)
        broker.finish(2, Outcome(computed=["fuse"], seconds=2))
        first.cancel()
        return await second

    assert asyncio.run(scenario()) == Outcome(computed=["fuse"], seconds=3)


@pytest.mark.parametrize("finishes_first", [False, True])
def test_a_trial_whose_actor_was_lost_keeps_its_work(finishes_first):
    async def scenario():
        broker = Broker("float32", idle_seconds=60)
        lost_call = step(broker, make_task(0))
        await broker.exchange(0, "float32", None)
        lost_call.cancel()
        if finishes_first:
            broker.finish(0, Outcome(computed=["base"]))
        new_call = step(broker, make_task(0))
        await let_tasks_run()
        assert broker.workload().single_tasks == (0 if finishes_first else 1)
        broker.finish(0, Outcome(computed=["base"]))
        return await asyncio.wait_for(new_call, 2)

    assert asyncio.run(scenario()).computed == ["base"]


def test_a_further_step_continues_a_training_and_an_end_stops_it():
    async def scenario():
        broker = Broker("float32", idle_seconds=60)
        decisions = []

        async def work():
            await broker.exchange(0, "float32", None)
            for share in (0.25, 0.5):
                decisions.append(await broker.should_stop(0, Validation("base", share, 60)))
            broker.finish(0, Outcome(pruned=True, seconds=5))

        worker = asyncio.create_task(work())
        shares = [(await step(broker, make_task(0))).share for _ in range(2)]
        assert (shares, decisions) == ([0.25, 0.5], [False])
        outcome = await broker.end("0")
        await worker
        return outcome, decisions

    assert asyncio.run(scenario()) == (Outcome(pruned=True, seconds=5), [False, True])


def test_a_trial_waits_only_for_the_stage_that_it_shares_with_a_worker_group():
    async def scenario():
        broker = Broker("float32", idle_seconds=60)
        trials = [step(broker, make_task(0)), step(broker, make_task(1))]
        for _ in trials:
            await broker.exchange(0, "float32", None)
            broker.finish(0, Outcome(handover=("base", 2)))
        await let_tasks_run()
        assert broker.request_group_task(1, size=2).number == 0
        assert broker.workload().waiting_trials == 1
        broker.start_stage(1, "base")
        broker.end_stage(1)
        broker.start_stage(1, "incremental-1")
        return await asyncio.wait_for(broker.exchange(0, "float32", None), 2)

    assert asyncio.run(scenario()).number == 1


@pytest.mark.parametrize("is_validating", [False, True])
def test_a_trial_that_tune_gave_up_on_frees_its_worker_and_is_not_pruned(is_validating):
    async def scenario():
        broker = Broker("float32", idle_seconds=60)
        actor = step(broker, make_task(0))
        await broker.exchange(0, "float32", None)
        decision = broker.should_stop(0, Validation("base", 0.5, 60))
        if is_validating:
            decision = asyncio.create_task(decision)
            await actor
        actor.cancel()
        return await broker.end("0", failed=True), await asyncio.wait_for(decision, 2)

    assert asyncio.run(scenario()) == (None, True)


def test_a_lost_workers_trial_remembers_its_checkpoint_over_retries():
    async def scenario():
        broker = Broker("float32", idle_seconds=60)
        for worker in range(2):
            attempt = step(broker, make_task(0))
            await broker.exchange(worker, "float32", None)
            if worker == 0:
                broker.report_checkpoint(worker)
            broker.remove_worker(worker, "killed")
            assert (await attempt).can_retry
        return await broker.end("0")

    outcome = asyncio.run(scenario())
    assert outcome.worker_lost and outcome.has_checkpoint


def test_an_outcome_keeps_the_field_names_that_studies_store():
    stored = Outcome(transient=True).model_dump(exclude_defaults=True)
    assert stored == {"passing": True}
    assert Outcome.model_validate(stored).transient
