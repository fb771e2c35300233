"""Images in the forms that chats hold them."""

import base64
from io import BytesIO


def file_of(image, format="PNG", **settings):
    image.save(file := BytesIO(), format, **settings)
    return file.getvalue()


def base64_of(image, format="PNG", **settings):
    return base64.b64encode(file_of(image, format, **settings)).decode()


def data_url(image):
    return f"data:image/png;base64,{base64_of(image)}"


def said(*parts, role="user"):
    """A message of strings, which are its texts, and images."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image", "image": part}
        for part in parts
    ]
    return {"role": role, "content": content}
