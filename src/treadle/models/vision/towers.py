"""The definitions of vision towers, each with the projector to its language model."""

import math
from functools import cache, partial, reduce

import numpy as np

from treadle.errors import TreadleError
from treadle.graph import maths
from treadle.graph.maths import pick_groups
from treadle.graph.ops import Concat, EncoderAttention, Op
from treadle.graph.tower import Tower
from treadle.models.config import Config, invalid
from treadle.models.vision import patches
from treadle.models.vision.builder import TowerBuilder
from treadle.models.vision.patches import PatchInput


def idefics3(net: TowerBuilder) -> Tower:
    return net.with_projector(
        _siglip(net), lambda x: net.linear("projector.linear_1", x, net.text_width)
    )


def gemma3(net: TowerBuilder) -> Tower:
    def project(x: Op) -> Op:
        return net.linear("projector.linear_1", net.rms_norm("projector.norm", x), net.text_width)

    return net.with_projector(_siglip(net), project, pools=True)


def _siglip(net: TowerBuilder) -> Op:
    pixels, positions = net.inputs(_grid_positions(net))
    x = net.patch_embedding(pixels) + positions
    for index in range(net.depth):
        x = net.layer(index, x, net.layer_norm, net.attention)
    return net.layer_norm("post_norm", x)


def _grid_positions(net: TowerBuilder) -> PatchInput:
    table = net.position_table()
    if (side := math.isqrt(len(table))) ** 2 != len(table):
        raise _bad_positions("are not for a square of patches")
    return patches.grid_positions(table.reshape(side, side, -1))


def mistral3(net: TowerBuilder) -> Tower:
    """Pixtral's tower."""
    net.config.require("vision_feature_layer", -1)
    net.config.require("projector_hidden_act", "gelu")
    frequencies = net.rope_frequencies(net.heads.size // 2)
    pixels, rope = net.inputs(patches.axial_rope(frequencies[::2], frequencies[1::2]))
    x = net.rms_norm("pre_norm", net.patch_embedding(pixels))
    for index in range(net.depth):
        x = net.layer(index, x, net.rms_norm, partial(net.attention, rope=rope))

    def project(x: Op) -> Op:
        if net.processor.merge > 1:  # it takes each feature of all the patches together
            by_feature = pick_groups(x, 1, np.arange(x.width).reshape(-1, net.width).T.ravel())
            x = net.linear("projector.merger", by_feature, net.width)
        return _projector_mlp(net, "projector", x, net.text_width)

    if net.processor.merge > 1:
        net.config = net.config.with_settings(rms_norm_eps=net.config.get("text_norm_eps"))
        x = net.rms_norm("projector.norm", x)
    return net.with_projector(x, project)


def _projector_mlp(net: TowerBuilder, name: str, x: Op, width: int) -> Op:
    hidden = maths.exact_gelu(net.linear(f"{name}.linear_1", x, width))
    return net.linear(f"{name}.linear_2", hidden, net.text_width)


def qwen2_5_vl(net: TowerBuilder) -> Tower:
    """Most of its layers attend only within square windows."""
    full_layers = layer_numbers(net.config, "fullatt_block_indexes")
    window = net.config.count("window_size") // (net.processor.patch * net.processor.merge)
    pixels, rope, reach = net.inputs(_even_rope(net), patches.WINDOW_REACH)
    x = net.patch_embedding(pixels)
    for index in range(net.depth):
        attention = partial(net.attention, rope=rope, reach=None if index in full_layers else reach)
        x = net.layer(index, x, net.rms_norm, attention)
    return net.with_projector(
        net.rms_norm("post_norm", x),
        lambda x: _projector_mlp(net, "projector", x, x.width),
        window=window,
    )


def qwen3_vl(net: TowerBuilder) -> Tower:
    """Also Qwen3.5's. With deepstack, the results of some layers have projectors of their own."""
    tapped_layers, taps = layer_numbers(net.config, "deepstack_visual_indexes"), []
    pixels, positions, rope = net.inputs(_grid_positions(net), _even_rope(net))
    x = net.patch_embedding(pixels) + positions
    for index in range(net.depth):
        x = net.layer(index, x, net.layer_norm, partial(net.attention, rope=rope))
        if index in tapped_layers:
            taps.append(x)
    results = [net.layer_norm("post_norm", x), *taps]

    def project(x: Op) -> Op:
        by_result = np.arange(x.width // net.width).reshape(-1, len(results)).T
        last, *tapped = (pick_groups(x, net.width, groups) for groups in by_result)
        projected = [_projector_mlp(net, "projector", last, last.width)]
        for number, tap in enumerate(tapped):
            normed = net.layer_norm(f"deepstack.{number}.norm", tap)
            projected.append(_projector_mlp(net, f"deepstack.{number}", normed, tap.width))
        return reduce(Concat, projected)

    return net.with_projector(reduce(Concat, results), project)


def layer_numbers(config: Config, name: str) -> list[int]:
    """A setting that lists some of the tower's layers."""
    numbers, depth = config.get(name, []), config.count("num_hidden_layers")
    is_list = isinstance(numbers, list) and all(type(n) is int and 0 <= n < depth for n in numbers)
    if not is_list or numbers != sorted(set(numbers)):
        raise invalid(name, numbers, f"some of the tower's {depth} layers, in order")
    return list(numbers)


def _even_rope(net: TowerBuilder) -> PatchInput:
    """2-D RoPE with the same frequencies for rows and for columns."""
    if net.heads.size % 4:
        raise invalid("the size of the tower's heads", net.heads.size, "a multiple of 4")
    frequencies = net.rope_frequencies(net.heads.size // 4)
    return patches.axial_rope(frequencies, frequencies)


def gemma4(net: TowerBuilder) -> Tower:
    """Has Gemma's own layers, whose matmuls may be clipped on both sides."""
    heads, hidden_width = net.heads, net.config.count("intermediate_size")
    pixels, positions, rope = net.inputs(_axial_positions(net), _even_rope(net))

    @cache  # matmuls that share an input and its bounds can then be merged
    def within(x: Op, low: float, high: float) -> Op:
        lows, highs = (np.full(x.width, bound, np.float32) for bound in (low, high))
        return maths.minimum(maths.maximum(x, lows), highs)  # numbers would each make a kernel

    def clipped(name: str, x: Op) -> Op:
        if f"{name}_min" not in net.weights:
            return x
        return within(x, *(net.flat(f"{name}_{end}", 1).item() for end in ("min", "max")))

    def linear(name: str, x: Op, width: int) -> Op:
        return clipped(f"{name}.output", net.linear(name, clipped(f"{name}.input", x), width))

    def rotary(name: str, x: Op, count: int) -> Op:
        """Queries or keys. A stored head is two of half the size: the column's, then the row's."""
        normed = net.rms_norm(
            f"{name}_norm", linear(f"{name}_proj", x, count * heads.size), heads.size
        )
        quarters = np.arange(4 * count).reshape(count, 4)[:, [2, 0, 3, 1]]
        return pick_groups(normed, heads.size // 4, quarters.ravel())

    def attention(name: str, x: Op) -> Op:
        queries, keys = rotary(f"{name}.q", x, heads.queries), rotary(f"{name}.k", x, heads.kv)
        values = net.plain_norm(linear(f"{name}.v_proj", x, keys.width), heads.size)
        mixed = EncoderAttention(queries, keys, values, heads.size, rope, scale=1.0)
        return linear(f"{name}.o_proj", mixed, x.width)

    def mlp(name: str, x: Op) -> Op:
        gate, up = (linear(f"{name}.{part}_proj", x, hidden_width) for part in ("gate", "up"))
        return linear(f"{name}.down_proj", net.activation(gate) * up, x.width)

    x = net.patch_embedding(pixels * 2 - 1) + positions
    for layer in map("layers.{}".format, range(net.depth)):
        y = attention(f"{layer}.self_attn", net.rms_norm(f"{layer}.input_layernorm", x))
        x = x + net.rms_norm(f"{layer}.post_attention_layernorm", y)
        y = mlp(f"{layer}.mlp", net.rms_norm(f"{layer}.pre_feedforward_layernorm", x))
        x = x + net.rms_norm(f"{layer}.post_feedforward_layernorm", y)

    def project(x: Op) -> Op:
        x = x * net.width**0.5
        if "std_bias" in net.weights:
            x = (x - net.flat("std_bias", x.width)) * net.flat("std_scale", x.width)
        return _gemma4_projector(net, x)

    return net.with_projector(x, project, pools=True)


def gemma4_unified(net: TowerBuilder) -> Tower:
    """Has no layers: each token is one large patch, embedded."""
    pixels, positions = net.inputs(_axial_positions(net))
    x = net.patch_embedding(net.layer_norm("patch_norm.1", pixels))
    normed = net.layer_norm("patch_norm.3", net.layer_norm("patch_norm.2", x) + positions)
    return net.with_projector(normed, partial(_gemma4_projector, net))


def _axial_positions(net: TowerBuilder) -> PatchInput:
    table, longest = net.position_table(), net.processor.tile_tokens * net.processor.merge
    if len(table) % 2 or len(table) < 2 * longest:
        raise _bad_positions(f"are not for {longest} rows and as many columns")
    by_column, by_row = (half[:longest].copy() for half in np.split(table, 2))
    return patches.axial_positions(by_row, by_column)


def _gemma4_projector(net: TowerBuilder, x: Op) -> Op:
    return net.linear("projector.linear_1", net.plain_norm(x), net.text_width)


def _bad_positions(problem: str) -> TreadleError:
    return TreadleError(f"the tower's position embeddings {problem}; use the model's own tower")
