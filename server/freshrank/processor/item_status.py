"""What a model reports about its item stores."""

from collections.abc import Collection

from msgspec.structs import replace

from freshrank.service.status import ItemStatus
from session_group.group import SessionGroup
from session_group.options import GroupOptions
from session_group.plan import Plan


def why_no_store(plan: Plan, options: GroupOptions) -> str:
    """For a model with features. Empty if it has an item store."""
    if not plan.items:
        return plan.why_no_items or "no feature set gives the model an input for each candidate"
    if options.backend != "cpu":
        return "the model runs on a GPU"
    if options.item_store_bytes < plan.items.entry_bytes:
        return f"item_store_bytes is {options.item_store_bytes}"
    return ""


def lasting_counts(groups: Collection[SessionGroup], earlier: ItemStatus) -> ItemStatus:
    """The counts that outlive the groups, added to earlier ones."""
    counts = list(filter(None, (group.item_counts() for group in groups)))
    return ItemStatus(
        hits=earlier.hits + sum(one.hits for one in counts),
        misses=earlier.misses + sum(one.misses for one in counts),
        skipped=earlier.skipped + sum(session.skipped_items for group in groups for session in group.sessions),
    )


def item_status(newest: SessionGroup, groups: Collection[SessionGroup], earlier: ItemStatus) -> ItemStatus:
    counts = list(filter(None, (group.item_counts() for group in groups)))
    why_off = why_no_store(newest.plan, newest.options)
    return replace(
        lasting_counts(groups, earlier),
        entries=sum(one.entries for one in counts),
        bytes=sum(one.size_bytes for one in counts),
        limit_bytes=0 if why_off else newest.options.item_store_bytes,
        why_off=why_off,
    )
