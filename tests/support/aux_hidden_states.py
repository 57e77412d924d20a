"""A model that returns auxiliary hidden states as for a drafter, which CPU engines do not run."""

from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM


class Qwen3MoeWithAuxStates(Qwen3MoeForCausalLM):
    def __init__(self, *, vllm_config, prefix=""):
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.set_aux_hidden_state_layers((1,))

    def forward(self, input_ids, positions, intermediate_tensors=None, inputs_embeds=None):
        hidden, (aux_hidden,) = super().forward(
            input_ids, positions, intermediate_tensors, inputs_embeds
        )
        # Through the running sum, every token's hidden state reaches the logits.
        return hidden + aux_hidden.cumsum(0).sin()
