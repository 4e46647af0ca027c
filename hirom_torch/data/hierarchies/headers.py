"""What the names of a table's columns, or of a record's fields, say about them."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

ID_KEYS = (
    "child",
    "child id",
    "id",
    "unique id",
    "category id",
    "label id",
    "node id",
    "code",
    "label name",
    "notation",
)
NAME_KEYS = (
    *("name", "display name", "child name", "category name", "title", "label", "category", "node"),
    *("preferred label", "pref label", "term"),
)
PATH_KEYS = ("path", "paths", "full path", "category path", "labels", "breadcrumb", "breadcrumbs")
ABOVE_PATHS = (*PATH_KEYS, *NAME_KEYS, "categories", "taxonomy", "hierarchy", "full name")
SYNONYM_KEYS = ("alt names", "alt labels", "alternative names", "alternative labels", "synonyms", "synonym")
DESCRIPTION_KEYS = ("description", "definition", "definitions", "scope note", "note", "notes")
MEANING_KEYS = SYNONYM_KEYS + DESCRIPTION_KEYS
CHILD_KEYS = ("children", "subcategory", "subcategories", "child ids", "children ids", "narrower")
RETIRED_KEYS = ("obsolete", "is obsolete", "deprecated", "is deprecated", "retired", "is retired", "deleted")
LIVE_KEYS = ("active", "is active")
STATUS_KEYS = ("status", "state", "term status", "concept status")
SUCCESSOR_KEYS = ("replaced by", "use instead", "superseded by")
SHEET_HEADERS = ("parent", "parent id", "parent code", "code", *PATH_KEYS)

PARENT_WORDS = {"parent", "parents", "parentid", "broader", "superclass", "supercategory", "hypernym", "pid"}
RELATION_WORDS = {"related", "see", "equivalent", "synonyms", "examples", "references", "mappings", "ancestors"}
ID_WORDS = {"id", "ids", "code", "codes", "uri", "key", "tax"}
PLAIN_WORDS = {
    *ID_WORDS,
    *("name", "label", "category", "class", "node", "term", "concept", "title", "item", "group", "path"),
}
DIRECTED_PAIRS = (("source", "target"), ("from", "to"), ("src", "dst"))
RANKS = (
    "category|department|class|family|segment|group|division|section|sector|industry|aisle|domain|area|topic|type"
    "|kingdom|phylum|order|genus|species|commodity|brick"
)
_LEVEL = re.compile(
    rf"((main|top|primary|secondary|product)|(sub)*)({RANKS})(name)?|({RANKS}|cat)?(level|tier|lvl|l)?\d+"
)


def words(name: str) -> list[str]:
    """`parentID` and `Parent_id` have the same."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name[:200]).casefold())


def pick(keys: Sequence[str], fields: Iterable[str]) -> str | None:
    """The field that goes by the earliest of `keys`."""
    return _pick(tuple(keys), tuple(fields))


@lru_cache(maxsize=1024)  # the records of one file have the same fields
def _pick(keys: tuple[str, ...], fields: tuple[str, ...]) -> str | None:
    by_key = {"".join(words(field)): field for field in fields}
    return next((by_key[bare] for key in keys if (bare := key.replace(" ", "")) in by_key), None)


@lru_cache(maxsize=1024)
def parent_field(fields: tuple[str, ...]) -> str | None:
    """A word for "parent", alone or with words that only say what the rows are. One that holds ids comes first."""
    naming_parents = [field for field in fields if PARENT_WORDS.intersection(words(field))]
    about_rows = PLAIN_WORDS.union(*(words(field) for field in fields if field not in naming_parents))
    found = [field for field in naming_parents if set(words(field)) <= PARENT_WORDS | about_rows]
    found += [
        pick([first], fields) or ""
        for first, second in DIRECTED_PAIRS
        if pick([first], fields) and pick([second], fields)
    ]

    return min(found, key=lambda field: (not is_id_field(field), len(words(field))), default=None)


def is_id_field(field: str) -> bool:
    return bool(ID_WORDS.intersection(words(field))) or field.casefold().endswith("code")


def level_fields(fields: Sequence[str]) -> list[str]:
    """Such as `Level 1`, `L2` or `Subcategory`, if there are several. Those with a number come first."""
    found = [field for field in fields if _LEVEL.fullmatch("".join(words(field))) and not field.isdecimal()]
    numbered = [field for field in found if field[-1].isdecimal()]
    return numbered if len(numbered) > 1 else found if len(found) > 1 else []
