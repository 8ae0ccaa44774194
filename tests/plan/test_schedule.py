from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.plan.schedule import lower_bound, one_f_one_b
from harness.plan.stages import layer_counts


def by_definition(forward, backward, count):
    """Each stage's list of work, each item starting when its predecessors have ended."""
    stages = len(forward)

    def order(stage):
        warm = min(stages - 1 - stage, count)
        steady = [item for j in range(count - warm) for item in (("f", warm + j), ("b", j))]
        return (
            [("f", j) for j in range(warm)]
            + steady
            + [("b", j) for j in range(count - warm, count)]
        )

    orders = [order(stage) for stage in range(stages)]
    places = [{item: index for index, item in enumerate(each)} for each in orders]

    @cache
    def end(stage, kind, j):
        index, source = places[stage][kind, j], stage + (1 if kind == "b" else -1)
        waits = [end(stage, *orders[stage][index - 1])] if index else [0]
        waits += [end(source, kind, j)] if 0 <= source < stages else []
        return max(waits) + (forward if kind == "f" else backward)[stage]

    return [end(0, "b", j) for j in range(count)][-1]


STAGES = st.lists(st.tuples(st.integers(1, 20), st.integers(1, 40)), min_size=1, max_size=6)


@given(STAGES, st.integers(1, 20))
def test_unequal_stages(stages, count):
    forward, backward = zip(*stages, strict=True)
    expected = by_definition(forward, backward, count)
    assert (
        lower_bound(forward, backward, count) <= one_f_one_b(forward, backward, count) == expected
    )


@given(STAGES)
def test_a_long_run_is_extrapolated_closely(stages):
    forward, backward = zip(*stages, strict=True)
    assert one_f_one_b(forward, backward, 400) == pytest.approx(
        by_definition(forward, backward, 400), rel=1e-3
    )


@pytest.mark.parametrize(("stages", "count"), [(32, 32), (4, 1), (1, 7), (8, 10**6)])
def test_equal_stages_match_the_closed_form(stages, count):
    assert one_f_one_b([1] * stages, [2] * stages, count) == 3 * (count + stages - 1)


@pytest.mark.parametrize(
    ("layers", "stages", "counts"),
    [(32, 4, [8] * 4), (10, 4, [2, 3, 3, 2]), (11, 4, [3, 3, 3, 2]), (3, 2, [2, 1])],
)
def test_the_ends_take_extra_layers_last(layers, stages, counts):
    assert layer_counts(layers, stages) == counts
