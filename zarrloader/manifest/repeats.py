"""Recognises a call of ``split`` that was made before, so that running a script twice moves no row."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from zarrloader.manifest.model import Document, Rule, field_names
from zarrloader.manifest.split_request import SplitRequest

_INHERITED_KEYS = ("group", "key", "ordered", "gap")


def rules_in_force(document: Document) -> list[Rule]:
    """The rules that divide rows, as people wrote them, without those whose splits a later rule has drawn again."""
    written = [rule for rule in document.current_rules if rule.first_row == 0 and rule.kind != "to"]
    return [
        rule for number, rule in enumerate(written) if not any(undoes(later, rule) for later in written[number + 1 :])
    ]


def undoes(later: Rule, rule: Rule) -> bool:
    """Whether the rule ``later`` pools the splits that ``rule`` made, and divides their rows anew."""
    if rule.by:
        return bool(rule.within and later.within == rule.within and later.pool)
    return set(rule.made_splits) <= set(later.divided_splits) and len(later.divided_splits) > 1


def repeated_rule(document: Document, request: SplitRequest) -> Rule | None:
    """The rule in force that this call made, or would have made."""
    for rule in reversed(rules_in_force(document)):
        has_other_seed = (rule.seed or 0) != (request.order_seed or 0)
        # No seed changes an ordered cut, so it takes replace as well to say that the cuts should move forward.
        cuts_again = rule.ordered and request.replace and request.order_seed not in (None, document.order.seed)
        if _matches_call(rule, request.keys) and not (has_other_seed and (rule.draws or cuts_again)):
            return rule
    return None


def _matches_call(rule: Rule, asked: Mapping[str, Any]) -> bool:
    """Whether a rule is the one that a call with the keys ``asked`` would make, apart from its seed."""
    if any(getattr(rule, key) != asked.get(key) for key in ("ratios", "by", "folds", "within")):
        return False
    if (rule.unit or "row") != asked.get("unit", "row"):
        return False
    if any(set(field_names(getattr(rule, key))) != set(field_names(asked.get(key))) for key in ("holdout", "stratify")):
        return False
    if asked.get("group") is False and rule.key and "key" not in asked:
        return False
    return all(_agrees(rule, key, asked) for key in _INHERITED_KEYS)


def _agrees(rule: Rule, key: str, asked: Mapping[str, Any]) -> bool:
    """The same question for one key that a rule can inherit, and so may have although the call did not give it."""
    stored = getattr(rule, key)
    if key not in asked:
        return stored is None or key in (rule.inherited or ())
    if not asked[key]:
        return not stored
    if key == "ordered":
        return bool(stored) and (rule.folds is not None or stored == list(asked["ratios"]))
    return bool(stored == asked[key] if key == "gap" else set(field_names(stored)) == set(field_names(asked[key])))
