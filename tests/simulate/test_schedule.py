from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.layout.layout import Layout
from harness.layout.stages import equal_stages
from harness.simulate.schedule import (
    KINDS,
    actions,
    in_flight,
    lower_bound,
    progress,
    simulate,
    timeline,
)


@st.composite
def pipelines(draw):
    schedule = draw(st.sampled_from(["1f1b", "gpipe", "interleaved", "zero_bubble"]))
    vpp = draw(st.integers(2, 3)) if schedule == "interleaved" else 1
    layout = Layout(pp=draw(st.integers(2, 5)), vpp=vpp, schedule=schedule)
    row = st.tuples(
        st.integers(1, 20), st.integers(1, 40), st.integers(0, 20 * (schedule == "zero_bubble"))
    )
    return layout, np.array(
        draw(st.lists(row, min_size=layout.chunks, max_size=layout.chunks)), float
    )


def by_definition(layout, times, count):
    """Each action waits for the one before it on its rank, and for the one that feeds it."""
    orders = actions(layout, count)
    before = {each: order[:i][-1:] for order in orders for i, each in enumerate(order)}

    @cache
    def end(kind, chunk, micro):
        feeding = {"F": ("F", chunk - 1), "B": ("B", chunk + 1), "W": ("B", chunk)}[kind]
        waits = [
            *before[kind, chunk, micro],
            (*feeding, micro),
            ("F", chunk, micro) * (kind == "B"),
        ]
        return (
            max([0, *(end(*each) for each in waits if each in before)])
            + times[chunk, KINDS.index(kind)]
        )

    return max(end(*each) for each in sorted(before, key=lambda each: each.micro))


@given(pipelines(), st.integers(1, 12))
def test_unequal_stages(pipeline, count):
    layout, times = pipeline
    expected = by_definition(layout, times, count)
    assert lower_bound(layout, times, count) <= simulate(layout, times, count) == expected
    spans = timeline(layout, times, count)
    assert sum(each.end_s - each.start_s for each in spans) == count * times.sum()
    assert len({each[1:4] for each in spans}) == len(spans)


@given(pipelines(), st.integers(1, 12))
def test_the_micro_batches_in_flight_are_those_of_the_schedule(pipeline, count):
    layout, last = pipeline[0], "W" if pipeline[0].schedule == "zero_bubble" else "B"
    for rank, order in enumerate(actions(layout, count)):
        held = np.cumsum([(kind == "F") - (kind == last) for kind, _, _ in order])
        moments = in_flight(layout.schedule, layout.pp, layout.vpp, count)[rank]
        assert moments.sum(1).max() == held.max()
        changes = [
            np.eye(layout.vpp)[c // layout.pp] * ((k == "F") - (k == last)) for k, c, _ in order
        ]
        by_chunk = np.cumsum(changes, 0)
        assert all((state <= moments).all(1).any() for state in by_chunk)
        assert all((moment == by_chunk).all(1).any() for moment in moments)


@given(pipelines(), st.integers(1, 8))
def test_progress_is_that_of_the_schedule_and_has_its_fullest_moments(pipeline, rounds):
    layout, last = pipeline[0], "W" if pipeline[0].schedule == "zero_bubble" else "B"
    count = rounds * layout.pp
    held, finished = progress(layout, count)
    for rank, order in enumerate(actions(layout, count)):
        done, states = np.zeros((2, layout.vpp)), set()
        for kind, chunk, _ in order:
            if kind == last:
                states.add((*(done[0] - done[1]), *done[1]))
            done[:, chunk // layout.pp] += kind == "F", kind == last
        moments = np.hstack([held[rank], finished[rank]])
        assert set(map(tuple, moments)) <= states
        for weight in (0, 0.1, 1, 10):  # of a finished micro-batch, beside one that is held
            weights = np.repeat([1, weight], layout.vpp)
            assert (moments @ weights).max() == pytest.approx(max(weights @ s for s in states))


def test_1f1b_is_the_order_of_pipedream_flush():
    first, last = actions(Layout(pp=2), 3)
    assert " ".join(f"{kind}{micro}" for kind, _, micro in first) == "F0 F1 B0 F2 B1 B2"
    assert " ".join(f"{kind}{micro}" for kind, _, micro in last) == "F0 B0 F1 B1 F2 B2"


def test_a_long_run_is_extrapolated_closely():
    layout, times = Layout(pp=4), np.array([[3, 5, 0], [2, 7, 0], [4, 4, 0], [1, 2, 0]], float)
    assert simulate(layout, times, 300) == pytest.approx(
        by_definition(layout, times, 300), rel=1e-3
    )


@pytest.mark.parametrize(("pp", "count"), [(32, 32), (2, 8), (1, 7), (8, 10**6)])
@pytest.mark.parametrize(
    ("schedule", "vpp", "times", "bubble"),
    [
        ("gpipe", 1, [1, 2, 0], 3),  # Huang et al., 2019
        ("1f1b", 1, [1, 2, 0], 3),
        ("interleaved", 4, [1 / 4, 2 / 4, 0], 3 / 4),  # Narayanan et al., 2021
        ("zero_bubble", 1, [1, 1, 1], 1 + 1 - 1),  # Qi et al., 2023: ZB-H1
        ("zero_bubble", 1, [1, 1.25, 0.75], 1 + 1.25 - 0.75),
    ],
)
def test_equal_stages_match_the_closed_forms(pp, count, schedule, vpp, times, bubble):
    layout = Layout(pp=pp, vpp=vpp, schedule=schedule)
    assert (
        simulate(layout, np.array([times] * layout.chunks), count) == 3 * count + (pp - 1) * bubble
    )


@pytest.mark.parametrize(
    ("layers", "stages", "counts"),
    [
        (32, 4, (8,) * 4),
        (10, 4, (2, 3, 3, 2)),
        (11, 4, (3, 3, 3, 2)),
        (3, 2, (2, 1)),
        (2, 4, (0, 1, 1, 0)),
    ],
)
def test_the_ends_take_extra_layers_last(layers, stages, counts):
    assert equal_stages(layers, stages) == counts
