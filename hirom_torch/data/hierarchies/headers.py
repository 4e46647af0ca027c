"""What the names of a table's columns, or of a record's fields, say about them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

ID_KEYS = (
    *("child", "child id", "id", "unique id", "category id", "label id", "node id", "taxon id"),
    *("code", "label name", "notation"),
)
NAME_KEYS = (
    *("name", "display name", "child name", "category name", "title", "label", "category", "node"),
    *("preferred label", "pref label", "term", "scientific name"),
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
ACCEPTED_KEYS = ("accepted name usage id", "accepted taxon id", "accepted id", "synonym of")
STATE_KEYS = RETIRED_KEYS + LIVE_KEYS + STATUS_KEYS + SUCCESSOR_KEYS + ACCEPTED_KEYS
INPUT_KEYS = ("text", "image", "sequence")
TAG_KEYS = ("categories", "tags", "product category", "product type")

PARENT_WORDS = {
    *("parent", "parents", "parentid", "parentnameusageid", "pid"),
    *("broader", "superclass", "supercategory", "hypernym"),
}
RELATION_WORDS = {
    *("related", "see", "equivalent", "synonyms", "examples", "references", "mappings", "ancestors"),
    *("attributes", "images", "links", "tags", "translations"),
}
ID_WORDS = {"id", "ids", "code", "codes", "uri", "key", "tax", "taxonid"}
NAME_WORDS = {"name", "title", "label", "description"}
PLAIN_WORDS = {
    *ID_WORDS,
    *("name", "label", "category", "class", "node", "term", "concept", "title", "item", "group", "path"),
}
DIRECTED_PAIRS = (("source", "target"), ("from", "to"), ("src", "dst"))
RANKS = (
    "category|department|class|family|segment|group|division|section|sector|industry|industrygroup|aisle|domain|area"
    "|topic|type|kingdom|phylum|order|genus|species|commodity|brick"
)
_LEVEL = re.compile(
    rf"(main|top|primary|secondary|product|(sub)*)({RANKS})|({RANKS}|cat)?(level|tier|lvl|l|cat)\d+|({RANKS})\d+"
)
_ROLES = ABOVE_PATHS + ID_KEYS + MEANING_KEYS + CHILD_KEYS + INPUT_KEYS + sum(DIRECTED_PAIRS, ())


class Level(NamedTuple):
    """The columns of one level's names and, if it has both, of its ids."""

    names: str
    ids: str | None = None


def words(name: str) -> list[str]:
    """`parentID`, `Parent_id` and `dwc:parentID` have the same."""
    return re.findall(r"[^\W_]+", re.sub(r"^[a-z]+:(?=[a-z])|(?<=[a-z])(?=[A-Z])", " ", name[:200]).casefold())


def pick(keys: Sequence[str], fields: Iterable[str]) -> str | None:
    """The field that goes by the earliest of `keys`."""
    return _pick(tuple(keys), tuple(fields))


def value_of(keys: Sequence[str], record: Mapping[str, Any]) -> Any:
    field = pick(keys, record)
    return None if field is None else record[field]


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
    found += [side for first, second in DIRECTED_PAIRS if pick([second], fields) and (side := pick([first], fields))]
    return min(found, key=lambda field: (not is_id_field(field), len(words(field))), default=None)


def is_id_field(field: str) -> bool:
    return bool(ID_WORDS.intersection(words(field))) or field.casefold().endswith("code")


def is_known(header: str) -> bool:
    """Whether it says what its column holds."""
    if len(header) > 60 or re.search(r"[\t,;|]|^# ", header):
        return False
    is_name = words(header)[-1:] in (["name"], ["title"]) or re.fullmatch(r"(?i)(name|title|label)[ _-]\w\w", header)
    has_role = is_name or is_id_field(header) or PARENT_WORDS.intersection(words(header))
    return bool(has_role or pick(_ROLES, [header]) or _LEVEL.fullmatch(subject_of(header)))


def subject_of(field: str) -> str:
    """`group`, `Group ID` and `group_name` have the same."""
    return "".join(word for word in words(field) if word not in ID_WORDS | NAME_WORDS)


def key_field(fields: Sequence[str], parent: str | None) -> str | None:
    """The column that identifies a label. Without parents, codes come before other ids, since they may nest."""
    others = [field for field in fields if field != parent and not PARENT_WORDS.intersection(words(field))]
    others = [field for field in others if not pick(ACCEPTED_KEYS, [field])]
    ids = [field for field in others if is_id_field(field)]
    like_parent = [field for field in others if set(words(field)) == set(words(parent or "")) - PARENT_WORDS]
    endings = ("id", "code", "notation") if parent else ("code", "notation", "id")

    candidates = [
        *filter(is_id_field, like_parent),
        *(field for field in others if not parent and field.casefold().endswith(("code", "notation"))),
        pick(ID_KEYS + tuple(second for _, second in DIRECTED_PAIRS), others),
        *(field for field in others if "child" in words(field)),
        *(field for ending in endings for field in ids if field.casefold().endswith(ending)),
        pick(NAME_KEYS, others),
        *like_parent,
        *ids,
        *others * (parent is not None and len(others) == 1),
    ]
    return next(filter(None, candidates), None)


def name_field(fields: Sequence[str], key: str) -> str | None:
    """The column of display names, among those that have no other role. A description stands in for them."""
    others = [field for field in fields if not PARENT_WORDS.intersection(words(field)) and not is_id_field(field)]
    beside_key = [field for field in others if subject_of(key) and subject_of(field) == subject_of(key)]
    by_word = [field for word in ("name", "title", "label") for field in others if word in words(field)]
    described = [field for field in others if "description" in words(field)] if is_id_field(key) else []

    usual = pick(NAME_KEYS, others)
    candidates = [usual if usual in by_word else None, *beside_key, *by_word, usual, *described]
    return next((field for field in candidates if field and not pick(SYNONYM_KEYS, [field])), None)


def level_fields(fields: Sequence[str]) -> list[Level]:
    """Such as `Level 1`, `L2` or `Subcategory`, if there are several. Those with a number come first."""
    subjects = [subject for subject in dict.fromkeys(map(subject_of, fields)) if _LEVEL.fullmatch(subject)]
    numbered = sorted((own for own in subjects if own[-1].isdecimal()), key=lambda own: int(re.sub(r"\D", "", own)))
    found = numbered if len(numbered) > 1 else subjects if len(subjects) > 1 else []
    return [level_of([field for field in fields if subject_of(field) == subject]) for subject in found]


def level_of(fields: Sequence[str]) -> Level:
    """From the columns about one level. Beside a column of names, a bare header stands for ids."""
    plain = [field for field in fields if not is_id_field(field)]
    names = min(plain, key=lambda field: not {"name", "title", "label"}.intersection(words(field)), default=fields[0])
    ids = [field for field in fields if field != names and "description" not in words(field)]
    return Level(names, next(iter(ids), None))
