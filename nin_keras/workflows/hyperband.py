"""Hyperband (Li et al., arXiv 1603.06560) with a configurable trial count, which keras-tuner's does not have."""

import itertools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import keras_tuner

REDUCTION_FACTOR = 3  # each round keeps a third of the candidates, and trains them for three times as many epochs


class Round(NamedTuple):
    """One round of successive halving.

    Args:
        trial_count: The number of candidates.
        epochs: The epoch that each candidate is trained until.
        is_promotion: Whether the candidates are the best of the previous round, instead of newly sampled.
    """

    trial_count: int
    epochs: int
    is_promotion: bool


def plan_rounds(max_epochs: int, trial_count: int | None = None) -> list[Round]:
    """Return the rounds of successive-halving brackets that total `trial_count` trials and each end at `max_epochs`.

    The brackets cycle from the highest round count to the lowest. If `trial_count` is None, there is one cycle.
    """
    max_round_count = next(count for count in itertools.count(1) if REDUCTION_FACTOR**count > max_epochs)
    # Each bracket is a list of the trial counts of its rounds.
    brackets = [
        [math.ceil(max_round_count / round_count * size) for size in _compute_minimal_bracket(round_count)]
        for round_count in range(max_round_count, 0, -1)
    ]
    remaining_trial_count = sum(map(sum, brackets)) if trial_count is None else trial_count
    rounds = []
    for round_sizes in itertools.cycle(brackets):
        if remaining_trial_count <= 0:
            break
        if sum(round_sizes) > remaining_trial_count:
            round_sizes = _fit_bracket(remaining_trial_count, len(round_sizes))
        for round_index, round_size in enumerate(round_sizes):
            later_round_count = len(round_sizes) - 1 - round_index
            epochs = math.ceil(max_epochs / REDUCTION_FACTOR**later_round_count)
            rounds.append(Round(round_size, epochs, is_promotion=round_index > 0))
        remaining_trial_count -= sum(round_sizes)
    return rounds


def _compute_minimal_bracket(round_count: int) -> list[int]:
    """Return the round sizes of a bracket whose last round has one trial, such as `[9, 3, 1]`."""
    return [REDUCTION_FACTOR**power for power in reversed(range(round_count))]


def _fit_bracket(trial_count: int, max_round_count: int) -> list[int]:
    """Return the round sizes of the longest bracket that has exactly `trial_count` trials."""
    minimal_brackets = map(_compute_minimal_bracket, range(max_round_count, 0, -1))
    minimal_sizes = next(sizes for sizes in minimal_brackets if sum(sizes) <= trial_count)
    multiplier = trial_count // sum(minimal_sizes)
    later_sizes = [size * multiplier for size in minimal_sizes[1:]]
    return [trial_count - sum(later_sizes), *later_sizes]


def _count_trials(rounds: Iterable[Round]) -> int:
    return sum(planned_round.trial_count for planned_round in rounds)


class HyperbandOracle(keras_tuner.oracles.RandomSearchOracle):
    """An oracle that samples candidates as a random search does, and schedules them with `plan_rounds`.

    Resuming with a higher `max_trials` adds brackets.
    """

    def __init__(
        self, objective: keras_tuner.Objective, max_epochs: int, max_trials: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(objective, _count_trials(plan_rounds(max_epochs, max_trials)), **kwargs)
        self.max_epochs = max_epochs
        self.rounds: list[Round] = []

    def populate_space(self, trial_id: str) -> dict[str, Any]:
        trials = sorted(self.trials.values(), key=lambda trial: int(trial.trial_id))
        planned_trial_count = _count_trials(self.rounds)
        if planned_trial_count <= len(trials):
            self.rounds += plan_rounds(self.max_epochs, self.max_trials - planned_trial_count)
        round_starts = [0, *itertools.accumulate(planned_round.trial_count for planned_round in self.rounds)]
        round_index = sum(start <= len(trials) for start in round_starts) - 1
        current_round = self.rounds[round_index]
        index_in_round = len(trials) - round_starts[round_index]

        promotable_trials = []
        if current_round.is_promotion:
            previous_trials = trials[round_starts[round_index - 1] : round_starts[round_index]]
            if any(trial in previous_trials for trial in self.ongoing_trials.values()):
                return {"status": "IDLE"}
            completed_trials = (trial for trial in previous_trials if trial.status == "COMPLETED")
            higher_is_better = self.objective.direction == "max"
            ranked_trials = sorted(completed_trials, key=lambda trial: trial.score, reverse=higher_is_better)
            promotable_trials = ranked_trials[index_in_round:]

        if promotable_trials:
            promoted_trial = promotable_trials[0]
            values = {**promoted_trial.hyperparameters.values, "tuner/trial_id": promoted_trial.trial_id}
        else:
            values = super().populate_space(trial_id)["values"]
            if not values:
                return self._end_round_early(round_index, index_in_round, trial_id)
        return {"status": "RUNNING", "values": {**values, "tuner/epochs": current_round.epochs}}

    def _end_round_early(self, round_index: int, trial_count: int, trial_id: str) -> dict[str, Any]:
        """Truncate a round to `trial_count` trials when the search space is exhausted, and return the next proposal.

        The candidates that were already sampled can still be promoted.
        """
        self.rounds[round_index] = self.rounds[round_index]._replace(trial_count=trial_count)
        later_rounds = self.rounds[round_index + 1 :]
        if later_rounds and later_rounds[0].is_promotion:
            return HyperbandOracle.populate_space(self, trial_id)
        return {"status": "STOPPED"}

    def _compute_values_hash(self, values: dict[str, Any]) -> str:
        """Hash `values` without the `tuner/` entries, so that a candidate is not sampled again for another round."""
        candidate_values = {name: value for name, value in values.items() if not name.startswith("tuner/")}
        return super()._compute_values_hash(candidate_values)

    def get_state(self) -> dict[str, Any]:
        return {**super().get_state(), "rounds": self.rounds}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        stored_rounds = state.get("rounds", [(len(self.trials), self.max_epochs, False)])
        self.rounds = [Round(*fields) for fields in stored_rounds]
