"""An image's tokens see one another in Gemma's language model, as they do in `transformers`."""

from contextlib import closing

import pytest
import torch
from support import tiny
from support.driving import greedy, smallest_budget
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.modeling_outputs import BaseModelOutputWithPooling

from outsize import LLM
from outsize.engine.engine import Engine
from outsize.ops.batch import InputEmbeddings
from outsize.runtime.options import Options
from outsize.system.sizes import KIB

IMAGE, START, COUNT = 270, 234, 36  # It is longer than the window, and lies in two segments.
TOKENS = torch.randint(IMAGE, [300], generator=torch.Generator().manual_seed(0))
TOKENS[START : START + COUNT] = IMAGE
ROWS = torch.randn(COUNT, tiny.SHAPE["hidden_size"], generator=torch.Generator().manual_seed(1))


def oracle(family, text):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "num_key_value_heads": 1}
    config = AutoConfig.for_model(
        family, text_config=text.config.to_dict(), vision_config=vision, tie_word_embeddings=False
    )
    config.image_token_id = IMAGE
    whole = AutoModelForImageTextToText.from_config(config).eval()
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    marks = "token_type_ids" if family == "gemma3" else "mm_token_type_ids"
    rows = ROWS[None] if family == "gemma3" else [ROWS]
    image = {"image": BaseModelOutputWithPooling(pooler_output=rows)}
    with torch.no_grad():
        given = {marks: (TOKENS[None] == IMAGE).long(), "mm_encoder_outputs": image}
        logprobs = whole(TOKENS[None], **given).logits[0, :-1].log_softmax(-1)
    return logprobs.gather(1, TOKENS[1:, None])[:, 0]


def ours(folder, start=START, count=COUNT, **options):
    with closing(Engine.open(str(folder), Options.parse(**options))) as engine:
        request = engine.input_processor.prepare(TOKENS.tolist(), greedy(1, prompt_logprobs=0))
        request.embeddings = [InputEmbeddings(start, ROWS[:count], b"", bidirectional=True)]
        engine.add(request)
        if start % count == 0:  # Short steps, of which the image fills one.
            engine.scheduler.step_tokens = count
        while engine.busy:
            engine.step()
        spilled = engine.runner.store.spilled
        pairs = zip(request.result.prompt_logprobs[1:], TOKENS[1:].tolist(), strict=True)
        return [row[token].logprob for row, token in pairs], spilled and spilled.written_bytes


@pytest.mark.parametrize(
    ("family", "config"), [("gemma3", {}), ("gemma4", {"use_bidirectional_attention": "vision"})]
)
def test_against_transformers(family, config, save):
    text = tiny.random_model(f"{family}_text", num_hidden_layers=5, **config)
    found, _ = ours(save(text), kv_cache="f32")
    torch.testing.assert_close(torch.tensor(found), oracle(family, text), rtol=0, atol=3e-4)


@pytest.mark.usefixtures("miniature")
@pytest.mark.parametrize("family", ["gemma3_text", "gemma4_text"])
def test_spilled_pages_change_no_bit(family, save):
    """Gemma 4's last layer reads the spilled pages that its first has just added to."""
    wide = {"num_key_value_heads": 6, "head_dim": 30, "global_head_dim": 32}
    folder, options = save(tiny.random_model(family, **wide)), {"kv_cache": "f32"}
    expected, _ = ours(folder, 247, 13, **options)
    least = smallest_budget(lambda ram: LLM(folder, ram=ram, **options))
    found, written = ours(folder, 247, 13, ram=least + 300 * KIB, **options)
    assert written
    assert found == expected
