"""Running a prompt with images on a back end, with no engine."""

from dataclasses import replace

import numpy as np

from support.vision import IMAGE_TOKEN, vision_tokenizer
from treadle.backends import ScheduledChunk
from treadle.backends.kv_cache import pages_for
from treadle.load.plan import LoadPlan
from treadle.options import LoadOptions


def rows_of(vision, image):
    return finished(vision.encode(vision.tiles(image)))


def finished(pieces):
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


def plan_of(path, device="reference", **options):
    return LoadPlan(path, LoadOptions(device=device, threads=2, **options))


def logits_with_images(plan, name, text, images):
    """The token ids of a text for a tiny family, as transformers has them, and their logits."""
    chunk, is_image = laid_out(plan.vision, vision_tokenizer(name).encode, text, images)
    plan.vision.close()
    count = len(chunk.tokens)
    pages = range(pages_for(count))
    sizes = {"pages": [len(pages)] * 2, "rows": count, "outputs": count, "length": count}
    backend = plan.backend(plan.graph, replace(plan.resources, **sizes, states=2))
    logits = backend.step([chunk._replace(pages=[pages, pages])]).copy()
    backend.close()
    return np.where(is_image, IMAGE_TOKEN, chunk.tokens).tolist(), logits
