import asyncio

from surg.execution.broker import Broker
from surg.execution.task import Outcome, Task


def task(number, rate):
    values = {"seed": 0, "base.lr": rate, "fuse.top_k": number}
    return Task(number=number, pipeline="", values=values, dataset_id="", metric="")


async def settle():
    for _ in range(10):
        await asyncio.sleep(0)


def test_a_trial_goes_to_the_worker_that_holds_its_features():
    async def scenario():
        broker, served = Broker("float32", idle_seconds=60), {}

        async def work(worker):
            outcome = None
            while given := await broker.exchange(worker, "bfloat16", outcome):
                assert given.precision == "float32"  # the sweep's, whatever this worker has
                served[given.number], outcome = worker, Outcome()
                await settle()

        workers = [asyncio.create_task(work(worker)) for worker in range(3)]
        await settle()
        await asyncio.gather(*(broker.run(task(number, number)) for number in range(3)))
        for number, rate in enumerate([2, 0, 1, 1], 3):
            await broker.run(task(number, rate))
        broker.limit(0)
        await asyncio.gather(*workers)
        return served

    served = asyncio.run(scenario())
    assert len({served[0], served[1], served[2]}) == 3
    assert [served[n] for n in (3, 4, 5, 6)] == [served[n] for n in (2, 0, 1, 1)]


def test_a_waiting_trial_holds_no_worker_and_an_idle_worker_is_released():
    async def scenario():
        broker = Broker(None, idle_seconds=0.05)
        trial = asyncio.create_task(broker.run(task(0, 0)))
        await broker.exchange(0, "float32", None)
        waiting = Outcome(waiting=True, seconds=1)
        assert await broker.exchange(0, "float32", waiting) is None
        assert broker.snapshot().single == 0
        broker.announce_stage_end()
        await broker.exchange(1, "float32", None)
        broker.finish(1, Outcome(computed=["fuse"], seconds=2))
        return await trial

    assert asyncio.run(scenario()) == Outcome(computed=["fuse"], seconds=3)


def test_the_first_results_wait_until_every_trial_actor_has_started():
    async def scenario():
        broker = Broker("float32", idle_seconds=60, company=2)
        first = asyncio.create_task(broker.run(task(0, 0)))
        await broker.exchange(0, "float32", None)
        broker.finish(0, Outcome())
        held = await asyncio.wait([first], timeout=0.2)
        second = asyncio.create_task(broker.run(task(1, 0)))
        await asyncio.wait_for(first, 2)
        second.cancel()
        return held[0]

    assert asyncio.run(scenario()) == set()
