"""vLLM's CUDA communicator, with int8 collectives."""

from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator

from vllm_weft.plugin.int8_communicator import Int8Communicator


class WeftCudaInt8Communicator(Int8Communicator, CudaCommunicator):
    """In use only with VLLM_WEFT_INT8_MIN_TOKENS."""
