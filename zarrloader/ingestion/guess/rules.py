"""The form that every guess takes: an ordered table of rules, in which the first rule that applies wins.

Each table has its own type of facts, which its rules look at. ``inspect`` prints the reason of the rule that won.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Generic, NamedTuple, TypeVar

from zarrloader.ingestion.plan.interpretation import Reason

Facts = TypeVar("Facts")


class Confidence(IntEnum):
    """How sure a rule is of its answer."""

    #: Ingest stops, with a command for each answer.
    UNSURE = 1
    #: Ingest goes on, and prints a command for the other answer.
    LIKELY = 2
    #: Ingest goes on.
    SURE = 3


UNSURE, LIKELY, SURE = Confidence


class GuessRule(NamedTuple, Generic[Facts]):
    """One row of a table: a condition, and the answer if the condition holds."""

    #: The condition. It is a pure function of names and shapes, so it can be tested without files.
    applies: Callable[[Facts], object]
    answer: str
    confidence: Confidence
    #: Completes "because ...".
    reason: str

    def about(self, subject: str) -> Reason:
        """Return the rule's answer about ``subject``, in the form that ``inspect`` shows."""
        return Reason(subject, self.answer, self.confidence.name.lower(), self.reason)


def decide(rules: Sequence[GuessRule[Facts]], facts: Facts) -> GuessRule[Facts]:
    """Return the first rule that applies. The last rule of a table must always apply."""
    return next(rule for rule in rules if rule.applies(facts))


def always(facts: object) -> bool:
    return True
