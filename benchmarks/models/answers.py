"""Tells a right answer, rounded differently, from another request's answer."""

from typing import NamedTuple

import numpy as np


class Answer(NamedTuple):
    wanted: np.ndarray
    tolerance: float

    def matches(self, found):
        return np.linalg.norm(np.ravel(found) - self.wanted) <= self.tolerance


class Requests:
    """Each answer must be five times nearer to a plain call's than the next request's is."""

    def __init__(self, arguments, answers):
        self.arguments = arguments
        answers = answers.astype(np.float64)
        squares = (answers**2).sum(1)
        distances = squares + squares[:, None] - 2 * answers @ answers.T
        np.fill_diagonal(distances, np.inf)
        self.answers = list(map(Answer, answers, np.sqrt(distances.min(1)) / 5))

    def check(self, found):
        """`found` has answers by the index of their request."""
        wrong = [index for index, each in found.items() if not self.answers[index].matches(each)]
        if wrong or not found:
            raise AssertionError(f"{len(wrong)} of {len(found)} answers are wrong")
