"""Running a prompt with images on a back end, with no engine."""

from dataclasses import replace

import numpy as np

from treadle.backends import ScheduledChunk
from treadle.backends.kv_cache import pages_for


def rows_of(vision, image):
    pieces = vision.encode(vision.tiles(image))
    try:
        while True:
            next(pieces)
    except StopIteration as end:
        return end.value


def laid_out(vision, encode, text, images):
    """The prompt as one chunk without pages, and which of its tokens take an image's rows."""
    first, *rest = text.split(vision.marker)
    parts, layouts = [first], [vision.layout(*image.size) for image in images]
    for layout, after in zip(layouts, rest, strict=True):
        for part in (*layout.parts, after):
            if isinstance(part, str) and isinstance(parts[-1], str):
                parts[-1] += part
            else:
                parts.append(part if isinstance(part, str) else (part, layout))

    tokens, positions, ends, offsets, is_image = [], [], [], [], []
    position = 0
    for part in parts:
        count, layout = (0, None) if isinstance(part, str) else part
        own = [vision.token_id] * count if layout else encode(part)
        steps, has_grid = np.arange(len(own)), layout and layout.offsets is not None
        positions += (position + steps * (not has_grid)).tolist()
        position += layout.positions if has_grid else len(own)
        offsets += list(layout.offsets) if has_grid else [(0, 0)] * len(own)
        sees_ahead = layout and vision.is_bidirectional
        ends += [len(tokens) + (count if sees_ahead else n + 1) for n in steps]
        tokens += own
        is_image += [bool(layout)] * len(own)
    rows = np.zeros((len(tokens), vision.width), np.float32)
    rows[is_image] = np.concatenate([rows_of(vision, image) for image in images])
    chunk = ScheduledChunk(tokens, 0, (), len(tokens), 0, 1, 0, positions, ends, rows)
    return chunk._replace(rope_offsets=np.array(offsets) if np.any(offsets) else None), is_image


def logits_with_images(plan, tokenizer, text, images, image_token):
    """A text's token ids, with this one for each of an image's rows, and all their logits."""
    chunk, is_image = laid_out(
        plan.vision, lambda text: tokenizer.encode(text, add_special_tokens=False), text, images
    )
    plan.vision.close()
    count = len(chunk.tokens)
    pages = range(pages_for(count))
    sizes = {"pages": [len(pages)] * 2, "rows": count, "outputs": count, "length": count}
    backend = plan.backend(plan.graph, replace(plan.resources, **sizes, states=2))
    logits = backend.step([chunk._replace(pages=[pages, pages])]).copy()
    backend.close()
    return np.where(is_image, image_token, chunk.tokens).tolist(), logits
