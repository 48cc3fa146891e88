import pytest

from mm_rl.driver.time_budget import TimeBudget


def budget_of(minutes):
    now = [1000.0]
    budget = TimeBudget(lambda: now[0])
    budget.minutes = minutes
    return budget, now


@pytest.mark.parametrize(("save", "iterations"), [(0, 31), (20, 34), (400, 27)])
def test_it_stops_while_the_longest_iteration_and_two_saves_still_fit(save, iterations):
    # Of 3,600 s, 125 are kept for an iteration, and 360, 40 or 800 for saves.
    budget, now = budget_of(60)
    now[0] += 50
    while not budget.spent():
        now[0] += 100
        budget.note_iteration(100, save if budget.iterations == 3 else 0)
    assert budget.iterations == iterations


def test_a_rollout_that_runs_long_is_stopped_in_time_to_save():
    budget, now = budget_of(600)
    now[0] += 36_000 - 601
    assert not budget.spent()
    now[0] += 2
    assert budget.spent()


def test_without_minutes_it_is_never_spent():
    budget, now = budget_of(None)
    now[0] += 1e9
    budget.note_iteration(1e9, 1e9)
    assert not budget.spent()
