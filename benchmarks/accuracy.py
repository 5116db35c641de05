"""The training time until `cnn` gets 90% of Fashion-MNIST's test set right."""

from __future__ import annotations

from collections.abc import Sequence

from benchmarks.measure import Field, Rows, say, teams
from benchmarks.team import Plan, Team

GOAL = 0.9
_MOST_CHECKS = 12
_STEPS_BETWEEN_CHECKS = 156  # a third of an epoch


def measure(names: Sequence[str], plan: Plan) -> Rows:
    """All train until the last one is there, so that their accuracies are after equal steps."""
    steps = _STEPS_BETWEEN_CHECKS

    def train(team: Team) -> None:
        own = field.row[team.name]
        own["seconds"] = own.get("seconds", 0) + team.ask("train")["seconds"]
        scores = own["scores"] = [*own.get("scores", ()), team.ask("score")["accuracy"]]
        own["steps"] = steps * len(scores)
        if scores[-1] >= GOAL and "goal_s" not in own:
            own |= {"goal_s": own["seconds"], "goal_steps": own["steps"]}

    with teams(names, plan) as everyone:
        field = Field(everyone)
        field.build(plan.cores, "accuracy", steps)
        for turn in range(_MOST_CHECKS):
            say(f"accuracy: to step {steps * (turn + 1)}")
            field.take_turns(turn, train)
            yield "cnn", field.row
            if all("goal_s" in field.row[team.name] for team in field.teams):
                break
