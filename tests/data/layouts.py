"""Random hierarchies, and code that writes them in every layout."""

import csv
import io
import json
import random

import yaml

STEMS = [
    "Tea",
    "Men's wear",
    "Pots & pans",
    "Café",
    "緑茶",
    "Salt, coarse",
    "X-ray",
    "no",
    "Name",
    "AC/DC",
    "3D",
    "Top 40",
]
IDS = [
    lambda number: str(number + 1),
    lambda number: f"{number + 1:04}",
    lambda number: f"k{7919 * (number + 1) % 9973:04}",
    lambda number: f"http://example.org/term/{37 * number + 5}",
]
EXTRAS = {
    "Rank": lambda rng: str(rng.randint(1, 9)),
    "Owner": lambda rng: rng.choice(["north", "south"]),
    "Remark": lambda rng: rng.choice(["", "see; also", 'the "new" one']),
}


def random_tree(seed):
    """The path to each label, parents first. The first three form a chain, and some have siblings."""
    rng = random.Random(seed)
    names = [f"{rng.choice(STEMS)} {letter}" for letter in "abcdefghijklmnopqrstuvwxyz"[: rng.randint(9, 26)]]
    paths = [(names[0],), tuple(names[:2]), tuple(names[:3]), (*names[:2], names[3]), (names[4],), tuple(names[4:6])]
    for name in names[6:]:
        paths.append((*rng.choice([(), *(path for path in paths if len(path) < 4)]), name))
    return sorted(paths)


def nested(paths, above=()):
    return {path[-1]: nested(paths, path) for path in paths if path[:-1] == above}


def layouts(paths, rng):
    """The texts of files that state their structure, and of files that do not, with the options that say it."""
    make_id = rng.choice(IDS)
    id_of = {path: make_id(number) for number, path in enumerate(rng.sample(paths, len(paths)))} | {(): ""}
    code = {path: ".".join(f"{paths.index(path[:end]) + 100}" for end in range(1, len(path) + 1)) for path in paths}

    rows = [(id_of[path], path[-1], id_of[path[:-1]]) for path in paths]
    edges = [(path[-2] if path[1:] else "", path[-1]) for path in paths]
    depth = max(map(len, paths))
    levels = [(*path, *[""] * (depth - len(path))) for path in paths]
    records = [{"id": own, "name": name, "parentId": parent or None} for own, name, parent in rows]

    def table(header, body, has_extras=True):
        extras = rng.sample(list(EXTRAS), rng.randint(0, 2)) if header and has_extras else []
        lines = [[*row, *(EXTRAS[extra](rng) for extra in extras)] for row in body]
        lines.insert(rng.randint(1, len(lines)), [])
        if header:
            case = rng.choice([str, str.upper, str.title])
            lines = [*rng.choice([[], [["Our labels"], []]]), list(map(case, [*header, *extras])), *lines]

        text = io.StringIO()
        csv.writer(text, delimiter=rng.choice(",;\t|")).writerows(lines)
        return text.getvalue()

    def branches(above, name, children):
        below = (path for path in paths if path[:-1] == above)
        return [{"id": id_of[path], name: path[-1], children: branches(path, name, children)} for path in below]

    def family(above):
        return [above[-1] if above else "Root", *(path[-1] for path in paths if path[:-1] == above)]

    stated = {
        "parents.csv": table(["id", "name", "parent_id"], rng.sample(rows, len(rows))),
        "edges.csv": table(["child", "parent"], [edge[::-1] for edge in edges]),
        "codes.csv": table(["code", "title"], [(code[path], path[-1]) for path in paths]),
        "levels.csv": table([f"Level {level + 1}" for level in range(depth)], levels),
        "paths.csv": table(["id", "path"], [(id_of[path], " > ".join(path)) for path in paths]),
        "paths.txt": "\n".join(" > ".join(path) for path in paths),
        "numbered_paths.txt": "\n".join(f"{id_of[path]} - {' > '.join(path)}" for path in paths),
        "outline.md": "\n".join(f"{'  ' * len(path[1:])}- {path[-1]}" for path in paths),
        "outline.txt": "\n".join("\t" * len(path[1:]) + path[-1] for path in paths),
        "code_first.txt": "\n".join(f"{code[path]} {path[-1]}" for path in paths),
        "code_last.txt": "\n".join(f"{path[-1]};A{code[path]}" for path in paths),
        "records.json": json.dumps({"version": 1, "categories": records}),
        "branches.json": json.dumps(branches((), "name", "children")),
        "wrapped.json": json.dumps({"catalogue": {"sections": branches((), "title", "aisles")}}),
        "nested.json": json.dumps(nested(paths)),
        "nested.yaml": yaml.safe_dump(nested(paths)),
        "terms.obo": "".join(
            f"[Term]\nid: {own}\nname: {name}\n" + f"is_a: {parent}\n" * bool(parent) for own, name, parent in rows
        ),
        "skos.ttl": "@prefix s: <http://www.w3.org/2004/02/skos/core#> .\n"
        + "".join(
            f'<x:{own}> a s:Concept; s:prefLabel "{name}"' + f"; s:broader <x:{parent}>" * bool(parent) + " .\n"
            for own, name, parent in rows
        ),
    }
    headers = ["Haus", "Gang", "Regal", "Fach"][:depth]
    unstated = {
        "bare_edges.csv": (table(None, edges), {"format": "edges"}),
        "bare_child_first.csv": (table(None, [edge[::-1] for edge in edges]), {"format": "child_first"}),
        "bare_parents.csv": (table(None, rows), {"id_column": 1, "name_column": 2, "parent_column": 3}),
        "bare_levels.csv": (table(None, levels), {"level_columns": list(range(1, depth + 1))}),
        "families.txt": (
            "\n".join("\t".join(own) for own in map(family, [(), *paths]) if own[1:]),
            {"format": "children"},
        ),
        "other_parents.csv": (
            table(["Nr", "Bezeichnung", "Oberbegriff"], rows),
            {"id_column": "Nr", "name_column": "Bezeichnung", "parent_column": "Oberbegriff"},
        ),
        "other_edges.csv": (table(["Oben", "Unten"], edges, False), {"id_column": "Unten", "parent_column": "Oben"}),
        "other_levels.csv": (table(headers, levels), {"level_columns": headers}),
        "other_paths.txt": ("\n".join(" :: ".join(path) for path in paths), {"separator": "::"}),
        "other_records.json": (
            json.dumps([dict(zip(["id", "name", "under"], row)) for row in rows]),
            {"parent_column": "under"},
        ),
    }
    return stated, unstated


def by_titles(h):
    short = {name: title.rpartition(" > ")[2] for name, title in zip(h.names, h.titles)}
    return {(short.get(parent), short[name]) for name in h.names for parent in h.parents(name) or [None]}
