import asyncio

import pytest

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
