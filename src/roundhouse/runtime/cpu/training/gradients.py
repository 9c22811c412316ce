"""The gradients of a graph's matrices, while its backward pass is recorded."""

from collections import defaultdict
from dataclasses import replace

from roundhouse.runtime.cpu.graph import Graph, Matrix


class Gradients:
    """A matrix may be used several times, and in parts. Each use gives a share, and those are added up."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._shares = defaultdict[int, list[tuple[int, Matrix]]](list)  # by buffer, each with its first column

    def give(self, x: Matrix, share: Matrix) -> None:
        shares = self._shares[x.buffer]
        if shares:  # one kernel may write those of neighbours side by side
            column, last = shares[-1]
            if (last.buffer, last.offset + last.width, column + last.width) == (share.buffer, share.offset, x.offset):
                shares[-1] = column, replace(last, width=last.width + share.width)
                return
        shares.append((x.offset, share))

    def take(self, x: Matrix) -> Matrix | None:
        """Of all of a buffer. None if the loss does not depend on it."""
        graph, shares = self._graph, self._shares.pop(x.buffer, [])
        whole = [share for _, share in shares if share.width >= x.width]
        if len(whole) == len(shares):
            for share in whole[1:]:
                graph.add("add", whole[0], y=share, out=(total := graph.new(x.width, False, x.top_k)))
                whole[0] = total
            return whole[0] if whole else None
        graph.add("clear", total := graph.new(x.width, False, x.top_k), out=total)
        for column, share in shares:
            graph.add("add", part := replace(total, offset=column, width=share.width), y=share, out=part)
        return total

    def move(self, old: Matrix, new: Matrix) -> None:
        """To a matrix that has been computed again."""
        if old != new:
            self._shares[new.buffer] += self._shares.pop(old.buffer, [])
