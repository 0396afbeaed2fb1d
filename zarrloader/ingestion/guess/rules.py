"""Every guess is an ordered table of rules, in which the first rule that applies wins."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Generic, NamedTuple, TypeVar

from zarrloader.ingestion.plan.interpretation import Reason

Facts = TypeVar("Facts")


class Confidence(IntEnum):
    #: Ingest stops, with a command for each answer.
    UNSURE = 1
    #: Ingest goes on, and prints a command for the other answer.
    LIKELY = 2
    #: Ingest goes on.
    SURE = 3


UNSURE, LIKELY, SURE = Confidence


class GuessRule(NamedTuple, Generic[Facts]):
    #: A pure function of names and shapes.
    applies: Callable[[Facts], object]
    answer: str
    confidence: Confidence
    #: Completes "because ...".
    reason: str

    def about(self, subject: str) -> Reason:
        return Reason(subject, self.answer, self.confidence.name.lower(), self.reason)


def decide(rules: Sequence[GuessRule[Facts]], facts: Facts) -> GuessRule[Facts]:
    """The last rule of a table always applies."""
    return next(rule for rule in rules if rule.applies(facts))


def always(facts: object) -> bool:
    return True
