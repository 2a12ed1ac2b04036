"""A minimum cut, by Dinic's algorithm, on Python's unbounded ints."""

from __future__ import annotations

from collections import deque

UNCUTTABLE = 1 << 120
SOURCE, SINK = 0, 1


class Network:
    """A flow network with numbered vertices, of which 0 is `SOURCE` and 1 is `SINK`."""

    def __init__(self, vertices: int) -> None:
        self._arcs: list[list[int]] = [[] for _ in range(vertices)]
        self._head: list[int] = []  # arc a ^ 1 is the reverse of arc a
        self._room: list[int] = []

    def connect(self, tail: int, head: int, capacity: int = UNCUTTABLE) -> None:
        self._arcs[tail].append(len(self._head))
        self._arcs[head].append(len(self._head) + 1)
        self._head += [head, tail]
        self._room += [capacity, 0]

    def sink_side(self) -> set[int]:
        """The vertices behind the cheapest cut; of equal cuts, the one nearest to the sink."""
        while SOURCE in (distance := self._distances_to_sink()):
            self._saturate_shortest_paths(distance)
        return set(distance)

    def _distances_to_sink(self) -> dict[int, int]:
        distance, queue = {SINK: 0}, deque([SINK])
        while queue:
            vertex = queue.popleft()
            for arc in self._arcs[vertex]:
                if self._room[arc ^ 1] and self._head[arc] not in distance:
                    distance[self._head[arc]] = distance[vertex] + 1
                    queue.append(self._head[arc])
        return distance

    def _saturate_shortest_paths(self, distance: dict[int, int]) -> None:
        head, room = self._head, self._room
        untried = {vertex: list(self._arcs[vertex]) for vertex in distance}
        path: list[int] = []
        while True:
            vertex = head[path[-1]] if path else SOURCE
            arcs = untried[vertex]
            if vertex == SINK:
                flow = min(room[arc] for arc in path)
                for arc in path:
                    room[arc] -= flow
                    room[arc ^ 1] += flow
                path.clear()
            elif not arcs:
                if not path:
                    return
                untried[head[path.pop() ^ 1]].pop()
            elif room[arcs[-1]] and distance.get(head[arcs[-1]]) == distance[vertex] - 1:
                path.append(arcs[-1])
            else:
                arcs.pop()
