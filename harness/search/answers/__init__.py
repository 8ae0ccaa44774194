"""Answers to the questions that follow a plan. Each searches again, so none is found unasked."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

from harness.errors import InputError
from harness.search.answers.alternatives import (
    Alternative,
    named_alternative,
    parse_settings,
    usual_alternatives,
)
from harness.search.answers.batch import BetterBatch, better_batches
from harness.search.answers.export import (
    TRAINERS,
    Export,
    check_recipe,
    export,
    refusals,
    trainer_named,
)
from harness.search.answers.frontier import frontier
from harness.search.planning import Planning
from harness.search.search import Planner
from harness.simulate.plan import Plan, Ranking


class Questions:
    """What a user asked besides the plan. It is checked before any time is spent."""

    def __init__(self, export: str | None = None, why: Sequence[str] = ()) -> None:
        self.export = None if export is None else trainer_named(export)
        self.why = (why,) if isinstance(why, str) else tuple(why)
        for each in self.why:
            parse_settings(each)

    def check(self, planning: Planning) -> None:
        if self.export:
            check_recipe(planning, self.export)


class Answers:
    def __init__(self, planning: Planning, planner: Planner, ranking: Ranking) -> None:
        self.planning, self.planner, self.ranking = planning, planner, ranking
        self.best = ranking.plans[0]

    def why(self, settings: str) -> Alternative:
        """The fate of the best layout with these settings, as in "tp=8,pp=2"."""
        return named_alternative(self.planner, settings)

    def export(self, framework: str) -> Export:
        return export(self.planning, self.planner, self.best.layout, framework)

    @cached_property
    def rivals(self) -> tuple[Alternative, ...]:
        """The runner-up, and the plain layouts that one would try first."""
        second = (Alternative("The runner-up", plan) for plan in self.ranking.plans[1:2])
        return (*second, *usual_alternatives(self.planner, self.best.layout))

    @cached_property
    def frontier(self) -> tuple[Plan, ...]:
        if self.ranking.solved:  # it would have to solve again under each limit
            return ()
        return frontier(self.planner, self.planning.space, self.best)

    @cached_property
    def batches(self) -> tuple[BetterBatch, ...]:
        return better_batches(self.planning, self.planner, self.best)

    @cached_property
    def launch(self) -> Export | None:
        """For the spec's framework or, if it names none, the trainer that objects least."""
        own = self.planning.spec.framework.like or self.planning.spec.framework.name
        trainers = [
            name for name in TRAINERS if own in (name, "other") and self.planning.graph.sizes
        ]
        trainers.sort(key=lambda name: len(refusals(self.planning, self.best.layout, name)))
        for name in trainers:
            with suppress(InputError):
                return self.export(name)
        return None
