"""The bytes that a pack of any size needs in each kind of layer and in the loss, from traces at a few sizes."""

from collections.abc import Sequence
from dataclasses import replace

from shardtune.plan.shapes import HeadShape, LayerShape
from shardtune.plan.tracer.allocations import TooManyOperators
from shardtune.plan.tracer.passes import LayerBytes, Pass, PassBytes, Tracer

# Larger packs are traced only at powers of two, so that a search over their sizes takes few traces.
MOST_EXACT_TOKENS = 1024
_FEWEST_TRACED_TOKENS = 16
# For a model that cannot be traced: the bytes that a layer saves for each value that enters or leaves a matrix.
_ROUGH_BYTES_PER_VALUE = 8


class Activations:
    """Remembers one model's traces, and estimates the passes between and beyond them."""

    def __init__(self, tracer: Tracer, shapes: Sequence[LayerShape], head: HeadShape) -> None:
        self._tracer, self._shapes, self._head = tracer, shapes, head
        self._known: dict[Pass, PassBytes] = {}
        self._most_traced_tokens: int | None = None
        # Why the model's code does not run without values, once a trace has shown that.
        self.failure: str | None = None

    def of(self, run: Pass) -> PassBytes:
        """Return the bytes that `run` needs."""
        if run not in self._known:
            self._known[run] = self._estimate(run)
        return self._known[run]

    def _estimate(self, run: Pass) -> PassBytes:
        tokens, most = run.sizes.tokens, self._most_traced_tokens
        power_below = 2 ** (tokens.bit_length() - 1)
        if most is not None and tokens > most:
            return self._along_line(run, most // 2, most)
        if tokens > max(MOST_EXACT_TOKENS, power_below):
            return self._along_line(run, power_below, 2 * power_below)
        try:
            return self._tracer.trace(run)
        except TooManyOperators:
            if power_below // 4 >= _FEWEST_TRACED_TOKENS:
                self._most_traced_tokens = power_below // 4
                return self._estimate(run)
            self.failure = "it runs too many operators"
        except Exception as error:  # A model's own code can raise anything, and its run may still work.
            self.failure = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        return self._rough(run)

    def _along_line(self, run: Pass, fewer: int, more: int) -> PassBytes:
        """Return the bytes of `run` on the straight line through its traces at `fewer` and `more` tokens."""
        low, high = (self.of(replace(run, sizes=run.sizes.scaled_to(tokens))) for tokens in (fewer, more))
        way = (run.sizes.tokens - fewer) / (more - fewer)

        def between(lows: Sequence[int], highs: Sequence[int]) -> list[int]:
            return [round(start + way * max(0, end - start)) for start, end in zip(lows, highs, strict=True)]

        layers = tuple(LayerBytes(*between(*pair)) for pair in zip(low.layers, high.layers, strict=True))
        return PassBytes(layers, *between(low[1:], high[1:]))

    def _rough(self, run: Pass) -> PassBytes:
        """Return a guess from the sizes of the matrices alone."""
        tokens = run.sizes.tokens
        hidden = tokens * self._head.width * self._head.itemsize
        layers = []
        for shape in self._shapes:
            values = sum(product.uses * (product.rows + product.columns) for product in shape.products)
            largest_matrix = max((product.weights for product in shape.products), default=0)
            activations = tokens * values * _ROUGH_BYTES_PER_VALUE
            peak = 2 * activations + largest_matrix * _ROUGH_BYTES_PER_VALUE
            saved = {"saved": activations, "recomputed": hidden, "inference": 0}[run.saving]
            layers.append(LayerBytes(saved, peak, peak, peak + 4 * shape.trained_weights))
        logits = tokens * (self._head.tokens if run.own_loop else self._head.slab_rows)
        return PassBytes(tuple(layers), hidden, 0, 8 * hidden + 2 * _ROUGH_BYTES_PER_VALUE * logits)
