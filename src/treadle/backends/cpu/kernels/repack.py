"""Moving the bits of stored blocks to their places in a panel, by a table from `bit_moves.py`."""

from treadle.backends.cpu.kernels.language import LANES, Function, Words, unaligned_word, words_at
from treadle.backends.cpu.kernels.tiles import load, spread, store, store_bytes, store_shorts


def move_bits() -> Function:
    """An item is all of a slab. Addresses and their sizes count bytes."""

    def kernel(
        item: int,
        scratch: Words,
        source: int,
        panels: int,
        blocks: int,
        block_bytes: int,
        fields: Words,
        field_count: int,
        moves: Words,
        target: int,
        target_block_bytes: int,
    ) -> None:
        words, row_bytes = (block_bytes + 3) // 4, blocks * block_bytes
        for panel in range(panels):
            # All of a panel is turned first, as reading a vector just after its lanes would stall.
            for block in range(blocks):
                first = source + panel * LANES * row_bytes + block * block_bytes
                for word in range(words):
                    at, turned = (
                        first + min(4 * word, block_bytes - 4),
                        (block * words + word) * LANES,
                    )
                    for quad in range(0, LANES, 4):
                        for lane in range(quad, quad + 4):
                            scratch[turned + lane] = unaligned_word(at + lane * row_bytes)
            for block in range(blocks):
                stored, move = scratch + block * words * LANES, moves
                for index in range(field_count):
                    field = fields + 4 * index
                    value = spread(field + 2)
                    for _ in range(field[3]):
                        shifted = (
                            load(stored + move[0] * LANES) >> spread(move + 1) << spread(move + 2)
                        )
                        value, move = value ^ shifted & spread(move + 3), move + 4
                    place = words_at(
                        target + (panel * blocks + block) * target_block_bytes + field[0]
                    )
                    if field[1] == 4:
                        store(place, value)
                    elif field[1] == 2:
                        store_shorts(place, value)
                    else:
                        store_bytes(place, value)

    return kernel
