"""Engines share the processor by time, here that of a clock which only their steps move."""

import threading

from servers import eventually

from hotcold.server.turns import Turns


def test_a_small_model_gets_as_much_time_as_a_large_one_and_never_runs_beside_it():
    steps, running = [], []
    turns = Turns(clock=lambda: sum(steps))

    def engine(seconds, count):
        for _ in range(count):
            turns.take(seconds)
            eventually(lambda: steps or len(turns._spent) == 2)
            running.append(seconds)
            assert running == [seconds]
            steps.append(running.pop())
        turns.leave(seconds)

    threads = [threading.Thread(target=engine, args=each) for each in [(10, 5), (1, 30)]]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    last = max(index for index, seconds in enumerate(steps) if seconds == 1)
    assert len(steps) == 35 and steps[:last].count(10) == 3
