"""Label Studio's JSON export, in which each task holds its inputs and the results of its annotations."""

from typing import Any


def is_label_studio_task(record: Any) -> bool:
    return isinstance(record, dict) and isinstance(record.get("data"), dict) and "annotations" in record


def as_record(task: dict[str, Any]) -> dict[str, Any]:
    """With the taxonomy paths and choices of its last annotation as `labels`. A task that has none lacks them."""
    record = {"id": task.get("id"), **task["data"]}
    done = [own for own in _objects(task["annotations"]) if not own.get("was_cancelled")]
    if not done:
        return record

    values = _objects([result.get("value") for result in _objects(done[-1].get("result"))])
    lists = [value.get(kind) for value in values for kind in ("taxonomy", "choices")]
    return record | {"labels": [label for labels in lists if isinstance(labels, list) for label in labels]}


def _objects(items: Any) -> list[dict[str, Any]]:
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []
