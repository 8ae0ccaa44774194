"""Answers to the questions that follow a plan. Each needs a search, so it waits until asked."""

import logging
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
from harness.search.trainer_limits import trainer_warning
from harness.simulate.plan import Plan, Ranking

log = logging.getLogger("harness")


class Questions:
    """A user's `--export` and `--why`, validated before any time is spent on planning."""

    def __init__(self, export: str | None = None, why: Sequence[str] = ()) -> None:
        self.export = None if export is None else trainer_named(export)
        self.why = (why,) if isinstance(why, str) else tuple(why)
        for settings in self.why:
            parse_settings(settings)

    def check(self, planning: Planning) -> None:
        if self.export:
            check_recipe(planning, self.export)
        if warning := trainer_warning(planning.spec, planning.graph):
            log.warning("warning: %s", warning)


class Answers:
    """Follow-up searches on a ranking. Each property searches when first read, then is cached."""

    def __init__(self, planning: Planning, planner: Planner, ranking: Ranking) -> None:
        self.planning, self.planner, self.ranking = planning, planner, ranking
        self.tie = planning.tie(ranking)
        self.best, self.first = self.tie.recommended, ranking.plans[0]

    def why(self, settings: str) -> Alternative:
        """The best layout with these settings, as in "tp=8,pp=2", or why none can run."""
        return named_alternative(self.planner, settings)

    def export(self, framework: str) -> Export:
        return export(self.planning, self.planner, self.best.layout, framework)

    def exports(self, framework: str) -> list[Export]:
        """Those of the ranked plans. Layouts that the trainer refuses may come to the same one."""
        found = (
            export(self.planning, self.planner, p.layout, framework) for p in self.ranking.plans
        )
        return list({one.plan.layout: one for one in found}.values())

    @cached_property
    def rivals(self) -> tuple[Alternative, ...]:
        """The alternatives to the winner: the runner-up, and the layouts most people try first."""
        ranked = [Alternative("The runner-up", plan) for plan in self.ranking.plans[1:2]]
        if self.best is not self.first:
            ranked.append(Alternative("The first plan", self.first))
        return (*ranked, *usual_alternatives(self.planner, self.best.layout))

    @cached_property
    def frontier(self) -> tuple[Plan, ...]:
        """The fastest plan under each of several memory limits, least memory first."""
        if self.ranking.solved:  # the per-op solver would have to run again under each limit
            return ()
        return frontier(self.planner, self.planning.space, self.first)

    @cached_property
    def batches(self) -> tuple[BetterBatch, ...]:
        """Global batches near the spec's that would train much faster."""
        return better_batches(self.planning, self.planner, self.first)

    @cached_property
    def launch(self) -> Export | None:
        """A config for the spec's framework or, if it has none, the trainer that refuses least."""
        framework = self.planning.spec.framework.like or self.planning.spec.framework.name
        trainers = [
            name for name in TRAINERS if framework in (name, "other") and self.planning.graph.family
        ]
        trainers.sort(key=lambda name: len(refusals(self.planning, self.best.layout, name)))
        for name in trainers:
            with suppress(InputError):
                return self.export(name)
        return None
