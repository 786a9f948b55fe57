"""Conversations with images, and what `transformers` makes of them."""

import base64
import io
from contextlib import closing

from outsize.engine.engine import Engine
from outsize.runtime.options import Options
from outsize.runtime.parallel.opening import lead_or_follow
from outsize.text.image_parts import MessageImages
from support import vision
from support.driving import greedy

PARAMS = greedy(6, ignore_eos=True, logprobs=0)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(saved(image)).decode()


def asking(*pieces, role="user"):
    """A message of texts and pictures, in the form of `transformers`."""
    parts = [
        {"type": "text", "text": each}
        if isinstance(each, str)
        else {"type": "image", "image": each}
        for each in pieces
    ]
    return {"role": role, "content": parts}


def submit(engine, messages, params=PARAMS):
    images = MessageImages(local=True)
    prompt = engine.template.prompt(images.in_messages(messages), images)
    return engine.submit(prompt.tokens, params, images=prompt.images)


def replies_of_ranks(folder, options, chats):
    """For each rank to run."""
    requests = []

    def lead(joined):
        with closing(Engine.open(str(folder), joined)) as engine:
            requests.extend(submit(engine, chat, greedy(6, ignore_eos=True)) for chat in chats)
            while engine.busy:
                engine.step()

    lead_or_follow(str(folder), Options.parse(**options), lead)
    return [each.result for each in requests]


def their_inputs(family, messages, add_generation_prompt=True):
    text = vision.tokenizer(family).apply_chat_template(
        messages, tokenize=False, add_generation_prompt=add_generation_prompt
    )
    parts = [x for each in messages if isinstance(each["content"], list) for x in each["content"]]
    if not (pictures := [x["image"] for x in parts if "image" in x]):
        return {
            "input_ids": vision.tokenizer(family).encode(
                text, add_special_tokens=False, return_tensors="pt"
            )
        }
    return vision.model_inputs(family, text, pictures)
