import asyncio

import pytest

from surg.execution.broker import Broker
from surg.execution.task import Outcome, Task


def make_task(number, lr):
    values = {"seed": 0, "base.lr": lr, "fuse.top_k": number}
    return Task(number=number, pipeline="", values=values, dataset_id="", metric="")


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
        await asyncio.gather(*(broker.run(make_task(number, number)) for number in range(3)))
        for number, lr in enumerate([2, 0, 1, 1], 3):
            await broker.run(make_task(number, lr))
        broker.limit_single_workers(0)
        await asyncio.gather(*workers)
        return worker_of

    worker_of = asyncio.run(scenario())
    assert len({worker_of[0], worker_of[1], worker_of[2]}) == 3
    assert [worker_of[n] for n in (3, 4, 5, 6)] == [worker_of[n] for n in (2, 0, 1, 1)]


def test_a_waiting_trial_holds_no_worker_and_an_idle_worker_is_released():
    async def scenario():
        broker = Broker(None, idle_seconds=0.05)
        trial = asyncio.create_task(broker.run(make_task(0, 0)))
        await broker.exchange(0, "float32", None)
        waiting = Outcome(waiting=True, seconds=1)
        assert await broker.exchange(0, "float32", waiting) is None
        assert broker.workload().single_tasks == 0
        broker.announce_stage_end()
        await broker.exchange(1, "float32", None)
        broker.finish(1, Outcome(computed=["fuse"], seconds=2))
        return await trial

    assert asyncio.run(scenario()) == Outcome(computed=["fuse"], seconds=3)


@pytest.mark.parametrize("finishes_first", [False, True])
def test_a_trial_whose_actor_was_lost_keeps_its_work(finishes_first):
    async def scenario():
        broker = Broker("float32", idle_seconds=60)
        task = make_task(0, 0)
        lost_call = asyncio.create_task(broker.run(task))
        await broker.exchange(0, "float32", None)
        lost_call.cancel()
        if finishes_first:
            broker.finish(0, Outcome(computed=["base"]))
        new_call = asyncio.create_task(broker.run(task.model_copy(update={"requeued": True})))
        await let_tasks_run()
        assert broker.workload().single_tasks == (0 if finishes_first else 1)
        broker.finish(0, Outcome(computed=["base"]))
        return await asyncio.wait_for(new_call, 2)

    assert asyncio.run(scenario()).computed == ["base"]


def test_the_first_results_wait_until_every_trial_actor_has_started():
    async def scenario():
        broker = Broker("float32", idle_seconds=60, concurrency=2)
        first = asyncio.create_task(broker.run(make_task(0, 0)))
        await broker.exchange(0, "float32", None)
        broker.finish(0, Outcome())
        finished_early, _ = await asyncio.wait([first], timeout=0.2)
        second = asyncio.create_task(broker.run(make_task(1, 0)))
        await asyncio.wait_for(first, 2)
        second.cancel()
        return finished_early

    assert asyncio.run(scenario()) == set()


def test_an_outcome_keeps_the_field_names_that_studies_store():
    stored = Outcome(transient=True).model_dump(exclude_defaults=True)
    assert stored == {"passing": True}
    assert Outcome.model_validate(stored).transient
