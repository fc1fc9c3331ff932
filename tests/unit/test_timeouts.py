import asyncio

import pytest

from gpufence.background import cancel_other_tasks
from gpufence.node import workers
from gpufence.timeouts import wait_for


def test_a_cancellation_that_meets_the_result_is_not_lost():
    async def race():
        result = asyncio.get_running_loop().create_future()
        waiting = asyncio.create_task(wait_for(result, 60))
        await asyncio.sleep(0)
        result.set_result(1)
        waiting.cancel()
        await asyncio.wait([waiting])
        return waiting.cancelled()

    assert asyncio.run(race())


def test_late_work_has_cleaned_up_before_the_timeout_is_raised():
    steps = []

    async def work():
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            steps.append("cleaned up")

    async def give_up():
        with pytest.raises(asyncio.TimeoutError):
            await wait_for(work(), 0.01)
        steps.append("raised")

    asyncio.run(give_up())
    assert steps == ["cleaned up", "raised"]


@pytest.mark.timeout(60)
@pytest.mark.parametrize("turns", range(1, 5))
def test_the_daemons_exit_ends_a_task_that_is_starting_a_child(turns):
    async def main():
        starting = asyncio.create_task(workers.start("gpufence.scan.worker", longest_line=100))
        for _ in range(turns):
            await asyncio.sleep(0)
        await cancel_other_tasks()
        assert starting.done()

    asyncio.run(main())
