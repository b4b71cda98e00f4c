"""The automaton of one request's text, with a cursor at its longest earlier suffix."""


class SuffixAutomaton:
    def __init__(self) -> None:
        self._next: list[dict[int, int]] = [{}]
        self.links, self.lengths = [-1], [0]
        #: The length of the text when each state's strings first occurred.
        self.first_ends = [0]
        self.state = self.matched = self._last = 0

    def append(self, token: int) -> None:
        while self.state and token not in self._next[self.state]:
            self.state = self.links[self.state]
            self.matched = self.lengths[self.state]
        self.matched = self.matched + 1 if token in self._next[self.state] else 0
        self.state = self._next[self.state].get(token, 0)
        self._grow(token)
        # Growing may have split the cursor's state, and its match then lies in the copy.
        if self.state and self.matched <= self.lengths[self.links[self.state]]:
            self.state = self.links[self.state]

    def _add_state(self, length: int, first_end: int, link: int, edges: dict[int, int]) -> int:
        self.lengths.append(length)
        self.first_ends.append(first_end)
        self.links.append(link)
        self._next.append(edges)
        return len(self._next) - 1

    def _grow(self, token: int) -> None:
        p, length = self._last, self.lengths[self._last] + 1
        new = self._last = self._add_state(length, length, 0, {})
        while p >= 0 and token not in self._next[p]:
            self._next[p][token] = new
            p = self.links[p]
        if p < 0:
            return
        q = self.links[new] = self._next[p][token]
        if self.lengths[q] == self.lengths[p] + 1:
            return
        edges = dict(self._next[q])
        copy = self._add_state(self.lengths[p] + 1, self.first_ends[q], self.links[q], edges)
        while p >= 0 and self._next[p].get(token) == q:
            self._next[p][token] = copy
            p = self.links[p]
        self.links[q] = self.links[new] = copy
