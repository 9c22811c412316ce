"""A pipeline's description as a picture."""

from collections.abc import Callable
from typing import Any

Graph = dict[str, Any]


def _notes(op: dict[str, Any]) -> str:
    notes: list[Any] = [
        op["kind"] not in ("read", "model") and op["kind"] + f" x{op['concurrency']}" * (op["concurrency"] > 1),
        op["models"] and f"model {', '.join(op['models'])}",
        op["remote"] and "remote",
        op["batch_size"] > 1 and f"batches of {op['batch_size']}",
        op["map"] and f"for each of {op['map']}",
        op["conditional"] and "conditional",
        op["timeout"] and f"timeout {op['timeout']:g} s",
        op["retry"] > 1 and f"{op['retry']} attempts",
    ]
    return ", ".join(filter(None, notes))


def text(graph: Graph) -> str:
    """Each op has a line down the page, which ends at the last op that takes it as an input."""
    ops, rows = graph["ops"], []
    last_use = {name: index for index, op in enumerate(ops) for name in op["inputs"]}
    for index, op in enumerate(ops):
        row, joined = "", False
        for earlier in ops[:index]:
            goes_on = last_use[earlier["name"]] > index
            if earlier["name"] in op["inputs"]:
                row, joined = row + ("└├┴┼"[2 * joined + goes_on]) + "─", True
            else:
                row += ("│ " if goes_on else "  ") if not joined else ("│─" if goes_on else "──")
        rows.append((f"{row}● {op['name']}", _notes(op)))
    width = max(len(row) for row, _ in rows)
    return "\n".join([graph["name"], *(f"{row:{width}}   {notes}".rstrip() for row, notes in rows)])


def _numbered(graph: Graph, node: Callable[[int, str, str], str], arrow: str) -> list[str]:
    numbers = {op["name"]: index for index, op in enumerate(graph["ops"])}
    nodes = [node(numbers[op["name"]], op["name"], _notes(op)) for op in graph["ops"]]
    edges = [f"n{numbers[each]} {arrow} n{numbers[op['name']]}" for op in graph["ops"] for each in op["inputs"]]
    return [f"  {line}" for line in (*nodes, *edges)]


def mermaid(graph: Graph) -> str:
    def escaped(words: str) -> str:
        return "".join(each if each.isalnum() or each in " _,.-/" else f"#{ord(each)};" for each in words)

    def node(number: int, name: str, notes: str) -> str:
        return f'n{number}["{"<br>".join(map(escaped, filter(None, (name, notes))))}"]'

    return "\n".join(["flowchart TD", *_numbered(graph, node, "-->")])


def dot(graph: Graph) -> str:
    def node(number: int, name: str, notes: str) -> str:
        label = f"{name}\n{notes}".strip().replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
        return f'n{number} [shape=box, label="{label}"]'

    return "\n".join(["digraph {", *_numbered(graph, node, "->"), "}"])


DRAWINGS = {"text": text, "mermaid": mermaid, "dot": dot}
