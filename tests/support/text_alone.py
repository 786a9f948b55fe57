"""Causal classes for the text halves that `transformers` runs only within a multimodal model.

tests/test_naming.py checks these families against the whole models too.
"""

import torch
from transformers import AutoModel, AutoModelForCausalLM, GenerationMixin
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.models.glm5_next import modeling_glm5_next as glm
from transformers.models.muse_glimmer import modeling_muse_glimmer as muse


class _Causal:
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}  # noqa: RUF012

    def __init__(self, config):
        super().__init__(config)
        self.model = AutoModel.from_config(config)
        self.lm_head = torch.nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def forward(self, input_ids=None, attention_mask=None, position_ids=None, cache=None, **more):
        labels, count = more.pop("labels", None), more.pop("num_items_in_batch", None)
        given = {"attention_mask": attention_mask, "position_ids": position_ids, "cache": cache}
        out = self.model(input_ids=input_ids, **given, **more)
        logits, loss = self.finish(self.lm_head(out.last_hidden_state)), None
        if labels is not None:
            loss = self.loss_function(logits, labels, logits.shape[-1], num_items_in_batch=count)
        return CausalLMOutputWithPast(loss=loss, logits=logits, cache=out.cache)

    def finish(self, logits):
        return logits


class Glm5NextForCausalLM(_Causal, glm.Glm5NextPreTrainedModel, GenerationMixin):
    config_class = glm.Glm5NextTextConfig


class MuseGlimmerForCausalLM(_Causal, muse.MuseGlimmerPreTrainedModel, GenerationMixin):
    config_class = muse.MuseGlimmerTextConfig

    def finish(self, logits):
        cap = self.config.final_logit_softcapping
        return (logits * self.config.output_multiplier / cap).tanh() * cap


def register():
    for each in Glm5NextForCausalLM, MuseGlimmerForCausalLM:
        AutoModelForCausalLM.register(each.config_class, each, exist_ok=True)
