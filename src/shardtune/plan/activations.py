"""The bytes that one pack needs in a layer and in the loss. Each term mirrors a tensor of `kernels/` or `model/`."""

from dataclasses import dataclass
from typing import NamedTuple

from shardtune.kernels.cpu import TILE_BYTES
from shardtune.plan.shapes import HeadShape, LayerShape, Product

# Flash attention's backward pass pads each sequence's queries by this many rows.
FLASH_SPARE_ROWS = 128


@dataclass(frozen=True)
class Pass:
    """One pack, and what decides the kernels that it meets."""

    tokens: int
    # Keys that attention reads, which counts a shared prefix for each of its sequences. Then the longest sequence,
    # and how many there are.
    key_tokens: int
    sequence: int
    sequence_count: int
    itemsize: int
    on_gpu: bool
    has_flash: bool
    compiled: bool
    # Through our attention function, and not the model's own.
    packed: bool
    eight_bit: bool
    mlp_tokens: int | None


class LayerBytes(NamedTuple):
    # Kept from the forward pass until the backward pass.
    saved: int
    # The most that each pass holds beside that.
    forward: int
    backward: int
    # The most that a pass without gradients holds.
    inference: int


class _Block(NamedTuple):
    saved: float
    forward: float
    backward: float


def layer_bytes(shape: LayerShape, run: Pass) -> LayerBytes:
    hidden = run.tokens * shape.width * run.itemsize
    norms = run.tokens * (shape.fused_norms * run.itemsize + shape.other_norms * _other_norm_bytes(shape, run))
    norm_work = run.tokens * shape.width * (run.itemsize if run.compiled and not shape.other_norms else 16)
    norms += shape.dropouts * run.tokens * shape.width * _mask_bytes(run)
    attention = _attention(shape, run)
    chunk = min(run.tokens, run.mlp_tokens or run.tokens) if shape.has_mlp else run.tokens
    mlp = _mlp(shape, run, chunk)
    if chunk < run.tokens:
        mlp = _Block(hidden, hidden + max(hidden, mlp.saved + mlp.forward), hidden + mlp.saved + mlp.backward)
    # When the backward pass reaches attention, it has freed what the MLP and its norm saved.
    freed = mlp.saved + hidden
    backward = hidden + max(mlp.backward, 2 * hidden + norm_work - mlp.saved, attention.backward - freed)
    forward = hidden + max(mlp.forward, hidden + norm_work - mlp.saved, attention.forward - freed)
    inference = 2 * hidden + max(mlp.saved + mlp.forward, norm_work, attention.saved + attention.forward)
    return LayerBytes(*map(int, (norms + attention.saved + mlp.saved, forward, backward, inference)))


def _other_norm_bytes(shape: LayerShape, run: Pass) -> int:
    """Return the bytes a value that Transformers' norms save: the fp32 input, and the output too if trained."""
    return 4 + 4 * any(product.trained for product in shape.mixing)


def _mask_bytes(run: Pass) -> int:
    return 1 if run.on_gpu else run.itemsize


def _adapters(products: tuple[Product, ...], run: Pass) -> int:
    """Return a token's bytes that adapters save, beside their inputs."""
    return sum(
        product.uses * run.itemsize * (product.rank + product.dora * product.rows)
        + product.dropout * product.columns * (run.itemsize + _mask_bytes(run))
        for product in products
    )


def _saves_input(products: tuple[Product, ...]) -> bool:
    return any(product.trained or (product.rank and not product.dropout) for product in products)


def _decoding(products: tuple[Product, ...], run: Pass) -> int:
    """Return the bytes for decoding the largest matrix. Small ones are decoded together, and eagerly in pieces."""
    dense = [product for product in products if product.decoded and not product.experts]
    sizes = [product.weights for product in dense]
    together = sum(sizes[:-1])
    batch = 2**25 if run.on_gpu else 2**21
    experts = [min(max(p.weights, batch), p.weights * p.experts) for p in products if p.experts and p.decoded]
    weights = max([*sizes, together if together <= 2**25 else 0])
    if not run.on_gpu and not run.eight_bit and all(product.group < product.columns for product in dense):
        weights = min(weights, TILE_BYTES // run.itemsize)
    weights = max([weights, *experts])
    piece = min(weights, 2**24 if run.on_gpu else 2**19)
    decoded = weights * run.itemsize + (0 if run.compiled else 9 * piece)
    if not run.eight_bit:
        return decoded
    # Both factors in 8 bits, and their product in 32. Eager code makes fp32 copies of each on the way.
    elements = max(p.weights + run.tokens * (p.columns + 4 * p.rows) for p in products)
    return decoded + elements * (1 if run.compiled else 9)


def _mlp(shape: LayerShape, run: Pass, tokens: int) -> _Block:
    products, size = shape.feed_forward, run.itemsize
    if not products:
        return _Block(0, 0, 0)
    ups = tuple(product for product in products if product.columns == shape.width and product is not products[-1])
    downs = tuple(product for product in products if product not in ups)
    expanded = sum(product.rows * product.uses for product in ups)
    inner = sum(product.columns * product.uses for product in downs)
    routed = sum(product.uses * shape.width for product in downs if product.experts)
    saved = _adapters(products, run) + size * (_saves_input(ups) * shape.width + expanded + 2 * routed)
    if shape.fused_mlp and not any(product.trained or product.dropout or product.dora for product in products):
        # Eager code makes a few copies of the piece of rows that it is working on.
        exchanging = 4 * size * min(inner, (2**23 if run.on_gpu else 2**18) / tokens)
        forward, backward = size * inner, size * inner + (0 if run.compiled else exchanging)
    else:
        saved += size * inner * ((expanded > inner) + _saves_input(downs) + 3 * shape.stepwise_activation)
        forward, backward = size * (inner + 2 * routed), size * (2 * inner + 2 * routed)
    multiplying = tokens * size * (inner + shape.width) + _decoding(products, run)
    # The experts' adapters are saved in the step's dtype.
    factors = size * sum(product.experts * product.rank * (product.rows + product.columns) for product in products)
    return _Block(tokens * saved + factors, max(tokens * forward, multiplying), max(tokens * backward, multiplying))


def _attention(shape: LayerShape, run: Pass) -> _Block:
    products, size, tokens = shape.mixing, run.itemsize, run.tokens
    if not products:
        return _Block(0, 0, 0)
    queries, keys = tokens * shape.queries, 2 * tokens * shape.keys
    saved = tokens * (_adapters(products, run) + size * shape.width * _saves_input(products[:-1]) + 4 * shape.heads)
    rotating = queries * (size if run.compiled and run.packed else 12)
    forward = size * (queries + keys) + max(rotating, _decoding(products, run))
    backward = size * (2 * queries + keys)
    windowed = shape.window is not None and shape.window < run.sequence
    scores = tokens * run.sequence * shape.heads
    if shape.state:
        state = 4 * tokens * shape.state
        return _Block(saved + 24 * queries + 5 * state, 2 * state, 4 * state)
    if shape.attention_dropout and not run.on_gpu:
        # A CPU's fused kernel has no dropout.
        return _Block(saved + 16 * queries + 12 * scores, forward + 4 * scores, backward + 8 * scores)
    if not run.packed:
        written = (
            scores * (4 + size + 3 * shape.attention_dropout) * shape.eager_attention
            + tokens * run.sequence * size * windowed
        )
        return _Block(saved + 5 * size * queries + written, forward + written, backward + 2 * size * queries + written)
    # Where one matrix makes the queries, keys and values, the values keep all three alive.
    saved += size * (queries + keys // 2) * (len(products) == 2)
    along_paths = keys * run.key_tokens // tokens
    if run.has_flash and shape.flash_heads and not shape.scored and not shape.attention_dropout:
        saved += size * (2 * queries + along_paths)
        # Flash attention sums the queries' gradient in fp32, and the keys' for each query head apart.
        backward += 4 * queries + 2 * size * run.key_tokens * shape.queries * (shape.keys < shape.queries)
        backward += 4 * FLASH_SPARE_ROWS * run.sequence_count * shape.queries
    elif not shape.attention_dropout and (shape.scored or windowed or (size == 2 and not run.on_gpu)):
        saved += size * (queries + keys + queries * _saves_input(products[-1:]))
        block = min(scores, max(2**26 if run.on_gpu else 2**21, 128 * run.sequence * shape.heads))
        forward = max(forward, size * (queries + keys) + block * (2 * size if run.compiled else 16))
        backward += size * queries + 4 * keys + block * (4 * size if run.compiled else 28)
    else:
        repeated = 2 * run.key_tokens * shape.queries if run.on_gpu else along_paths
        saved += size * (2 * queries + repeated + queries * (tokens > run.sequence))
        backward += size * repeated + 4 * queries * run.on_gpu
    return _Block(saved, forward, max(backward, size * queries + max(rotating, _decoding(products, run))))


def loss_bytes(head: HeadShape, run: Pass, own_loop: bool) -> int:
    """Return the peak bytes of the final norm, the head and the loss, as if every token were trained."""
    size, hidden = run.itemsize, run.tokens * head.width
    slab = head.slab_rows * head.width * size * head.copied
    if own_loop:
        # The logits, and in fp32 their copy, their log-softmax and its gradient.
        return 2 * size * hidden + slab + run.tokens * head.tokens * (size + 12)
    chunk = min(run.tokens, max(256, (2**26 if run.on_gpu else 2**23) // head.slab_rows))
    # A chunk's logits and weights, while those of the chunk before it are still there.
    logits = chunk * head.slab_rows * (size * (2 + (chunk < run.tokens)) + 16 * head.trained)
    if head.trained:
        # The backward pass computes the logits again, from every slab's copy.
        weights = head.slab_rows * (2 * size + 4) + head.tokens * size * head.copied
        return hidden * 4 * size + logits + weights * head.width
    normalizing = hidden * (3 * size if run.compiled else 2 * size + 16)
    # Eager code makes fp32 copies of the logits, and then of their product with the slab.
    working = chunk * (head.width * size if run.compiled else max(12 * head.slab_rows, 10 * head.width))
    return max(normalizing, hidden * (3 * size + 4) + slab + logits + working)
