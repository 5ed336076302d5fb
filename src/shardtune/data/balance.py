"""Which examples share a pack: few packs of even size, in which a common prefix counts once."""

from collections import defaultdict
from heapq import heappop, heappush, heapreplace
from itertools import islice

_ROOT = 0


class PrefixTree:
    """The sequences of some examples. A node is a run of tokens that ends where a sequence ends or two part.

    `lengths` has those of each example's sequences. Counted through, they are sorted by `order`, in which each shares
    `overlaps` tokens with the one before.
    """

    def __init__(self, lengths: list[list[int]], order: list[int], overlaps: list[int]) -> None:
        flat = [length for example in lengths for length in example]
        self.depths, self._parents = [0], [_ROOT]
        ends, node = [_ROOT] * len(flat), _ROOT
        for index, overlap in zip(order, overlaps, strict=True):
            child = node
            while self.depths[node] > overlap:
                child, node = node, self._parents[node]
            if self.depths[node] < overlap:
                node = self._parents[child] = self._add(node, overlap)
            if flat[index] > overlap:
                node = self._add(node, flat[index])
            ends[index] = node
        self.tokens = [depth - self.depths[parent] for depth, parent in zip(self.depths, self._parents, strict=True)]
        remaining = iter(ends)
        # For each example: its nodes, its tokens alone in a pack, and its tokens with no prefix shared.
        self.nodes = [self._above(list(islice(remaining, len(example)))) for example in lengths]
        self.sizes = [sum(self.tokens[node] for node in nodes) for nodes in self.nodes]
        self.whole_sizes = [sum(example) for example in lengths]

    def _add(self, parent: int, depth: int) -> int:
        self.depths.append(depth)
        self._parents.append(parent)
        return len(self.depths) - 1

    def _above(self, ends: list[int]) -> set[int]:
        """Return these nodes and all their ancestors."""
        nodes = {_ROOT}
        for node in ends:
            while node not in nodes:
                nodes.add(node)
                node = self._parents[node]
        return nodes


class _Packs:
    """Packs being filled, largest example first. Each node has a heap of the packs that hold it, smallest first."""

    def __init__(self, tree: PrefixTree, count: int, pack_tokens: int, whole_tokens: int) -> None:
        self._tree, self._pack_tokens = tree, pack_tokens
        self.examples: list[list[int]] = [[] for _ in range(count)]
        self.sizes, self._whole_room = [0] * count, [whole_tokens] * count
        self._nodes = [{_ROOT} for _ in range(count)]
        self._holders: dict[int, list[tuple[int, int]]] = defaultdict(list)
        self._holders[_ROOT] = [(0, pack) for pack in range(count)]
        # Packs that left a node's heap until the examples are small enough for them, the roomiest first.
        self._resting: list[tuple[int, int, int]] = []

    def add(self, example: int) -> bool:
        """Put the example in the pack that it leaves smallest. False if none has room."""
        tree = self._tree
        nodes, whole_size = tree.nodes[example], tree.whole_sizes[example]
        while self._resting and -self._resting[0][0] >= whole_size:
            _, node, pack = heappop(self._resting)
            heappush(self._holders[node], (self.sizes[pack], pack))
        holders = ((node, self._smallest_holder(node, whole_size)) for node in nodes if node in self._holders)
        choices = [(self.sizes[pack] - tree.depths[node], pack) for node, pack in holders if pack is not None]
        if not choices:
            return False
        pack = min(choices)[1]
        new_nodes = nodes - self._nodes[pack]
        size = self.sizes[pack] + sum(tree.tokens[node] for node in new_nodes)
        if size > self._pack_tokens:
            # An example longer than a pack gets one to itself.
            empty = self._smallest_holder(_ROOT, whole_size)
            if empty is None or self.sizes[empty]:
                return False
            pack, new_nodes, size = empty, nodes - {_ROOT}, tree.sizes[example]
        self.examples[pack].append(example)
        self.sizes[pack] = size
        self._whole_room[pack] -= whole_size
        self._nodes[pack] |= new_nodes
        for node in new_nodes:
            heappush(self._holders[node], (size, pack))
        return True

    def _smallest_holder(self, node: int, whole_size: int) -> int | None:
        heap = self._holders[node]
        while heap:
            size, pack = heap[0]
            # Packs only grow, so an entry need not be brought up to date before it reaches the top.
            if size != self.sizes[pack]:
                heapreplace(heap, (self.sizes[pack], pack))
            elif size and whole_size > self._whole_room[pack]:
                heappop(heap)
                heappush(self._resting, (-self._whole_room[pack], node, pack))
            else:
                return pack
        return None


def _fewest_packs(tree: PrefixTree, pack_tokens: int, whole_tokens: int) -> float:
    """Return a lower bound on the number of packs that can hold the examples."""
    ordinary = [example for example, size in enumerate(tree.sizes) if size <= pack_tokens]
    tokens = sum(tree.tokens[node] for node in set().union(*(tree.nodes[example] for example in ordinary)))
    whole = sum(min(tree.whole_sizes[example], whole_tokens) for example in ordinary)
    return len(tree.sizes) - len(ordinary) + max(tokens / pack_tokens, whole / whole_tokens)


def balanced_groups(tree: PrefixTree, ranks: int, pack_tokens: int, whole_tokens: int) -> list[list[int]]:
    """Return the examples of each pack, the largest pack first. Packs are added in rounds of one for each rank.

    A pack holds `pack_tokens` tokens, and `whole_tokens` if its shared prefixes are counted for each sequence.
    """
    largest_first = sorted(range(len(tree.sizes)), key=lambda example: -tree.whole_sizes[example])
    fewest, rounds = _fewest_packs(tree, pack_tokens, whole_tokens), 1
    while True:
        if rounds * ranks >= fewest:
            packs = _Packs(tree, rounds * ranks, pack_tokens, whole_tokens)
            if all(packs.add(example) for example in largest_first):
                by_size = sorted(range(rounds * ranks), key=lambda pack: -packs.sizes[pack])
                return [sorted(packs.examples[pack]) for pack in by_size if packs.examples[pack]]
        rounds += 1 + rounds // 8
