"""A conversation's `image_url` parts, from the request to the prompt."""

from nemo_inference.errors import InvalidRequestError
from nemo_inference.images.decoding import file_in
from nemo_inference.images.encoder import Upload
from nemo_inference.server.images import Embed
from nemo_inference.server.openai.schemas import ConversationBody, ImagePart
from nemo_inference.server.service import Service

MOST_IMAGES = 128


def uploads_in(service: Service, body: ConversationBody) -> list[Upload]:
    parts = {
        f"messages[{m}].content[{n}]": part.image_url
        for m, message in enumerate(body.messages)
        if isinstance(message.content, list)
        for n, part in enumerate(message.content)
        if isinstance(part, ImagePart)
    }
    if parts and not service.images:
        raise InvalidRequestError(next(iter(parts)), "it is an image, and this model takes only text")
    if len(parts) > MOST_IMAGES:
        raise InvalidRequestError("messages", f"they have {len(parts)} images; the limit is {MOST_IMAGES}")
    return [
        Upload(field := f"{part}.image_url.url", file_in(field, image.url), one_tile=image.detail == "low")
        for part, image in parts.items()
    ]


def with_images(service: Service, ids: list[int], uploads: list[Upload]) -> tuple[list[int], Embed]:
    """`ids` are the chat template's."""
    if not (uploads and service.images):
        return ids, tuple
    return service.images.place(ids, uploads, service.caller, service.engine)
