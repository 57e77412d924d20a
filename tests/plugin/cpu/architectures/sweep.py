"""Serves a tiny model of each architecture that vLLM and transformers share, in fp32 on a CPU.

    python -m tests.plugin.cpu.architectures.sweep LOG_DIRECTORY [MODEL_TYPE ...]

Prints a JSON line for each. Each runs in a fork of this process, which saves the imports.
"""

import gc
import json
import os
import re
import signal
import sys
import tempfile
import traceback
from pathlib import Path

# OpenMP's threads would not survive a fork.
os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", OMP_NUM_THREADS="1", VLLM_NO_USAGE_STATS="1")

import numpy
import torch
import transformers
from PIL import Image
from transformers.models.auto import modeling_auto
from vllm import LLM, EngineArgs, SamplingParams
from vllm.model_executor.models import registry

from tests.plugin.cpu.architectures import overrides
from tests.plugin.cpu.architectures.checkpoint import create_model, save_model
from tests.plugin.cpu.architectures.tiny_config import create_tiny_config
from tests.plugin.cpu.architectures.tiny_processor import NUM_WORDS, save_processor
from tests.support import models

TIMEOUT_S = 180
TOLERANCE = 1e-3
UNSUPPORTED_ERROR = re.compile(r"CPU platform does not support (.*?)\.( |$)")
TEXT_CLASSES = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
VISION_CLASSES = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
# The first prompt is longer than the sliding windows, and than a text model's step.
PROMPTS = models.random_prompts(41, 3)
PARAMS = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=5)
ENGINE = {
    "dtype": "float32",
    "enforce_eager": True,
    "kv_cache_memory_bytes": 256 << 20,
    "max_num_seqs": 2,
    "enable_prefix_caching": False,
}


def list_architectures():
    """The name of each model type's class."""
    supported = set(registry.ModelRegistry.get_supported_archs())
    names = sorted(supported & {*TEXT_CLASSES.values(), *VISION_CLASSES.values()})
    return {getattr(transformers, name).config_class.model_type: name for name in names}


def compute_error(output, logits):
    """The largest difference between the engine's logprobs and those of each step's `logits`."""
    steps = zip(output.logprobs, logits.float().log_softmax(-1), strict=True)
    return (
        torch.stack([row[t] - p.logprob for top, row in steps for t, p in top.items()]).abs().max()
    )


def compare_text(llm, model):
    # BLIP-2's `forward` requires an image.
    decoder = model.language_model if model.config.model_type == "blip-2" else model
    requests = llm.generate([{"prompt_token_ids": prompt} for prompt in PROMPTS], PARAMS)
    for prompt, request in zip(PROMPTS, requests, strict=True):
        (output,) = request.outputs
        token_ids = torch.tensor([prompt + list(output.token_ids[:-1])])
        inputs = {"input_ids": token_ids, "use_cache": False}
        if getattr(model.config, "prefix_lm", False):  # Its prompts attend bidirectionally.
            inputs["token_type_ids"] = (torch.arange(token_ids.shape[1]) < len(prompt)).long()[None]
        logits = decoder(**inputs).logits
        yield compute_error(output, logits[0, len(prompt) - 1 :])


def compare_image(llm, model, processor, placeholder):
    pixels = numpy.random.default_rng(0).integers(256, size=(120, 160, 3), dtype=numpy.uint8)
    image, text = Image.fromarray(pixels), f"w7 {placeholder} w11 w{NUM_WORDS - 1}"
    (request,) = llm.generate({"prompt": text, "multi_modal_data": {"image": image}}, PARAMS)
    (output,) = request.outputs
    options = overrides.PROCESSORS.get(model.config.model_type, {}).get("call", {})
    inputs = processor(text=[text], images=[image], return_tensors="pt", **options)
    prompt = inputs["input_ids"][0].tolist()
    assert prompt == request.prompt_token_ids, "the two processors give other prompts"
    expected = model.generate(
        **inputs,
        do_sample=False,
        max_new_tokens=PARAMS.max_tokens,
        eos_token_id=-1,
        prefix_allowed_tokens_fn=lambda _, ids: [output.token_ids[len(ids) - len(prompt)]],
        output_logits=True,
        return_dict_in_generate=True,
    )
    yield compute_error(output, torch.cat(expected.logits))


def check_default_config(model_type, class_name, directory):
    """Raise if the platform rejects the architecture from its config alone."""
    config = transformers.AutoConfig.for_model(model_type, architectures=[class_name])
    if fields := overrides.DEFAULT_TEXT_FIELDS.get(model_type):
        config.text_config.update(fields)
    config.save_pretrained(directory)
    try:
        EngineArgs(directory, skip_tokenizer_init=True, **ENGINE).create_engine_config()
    except Exception as error:  # transformers' defaults may lack a field that vLLM reads.
        if UNSUPPORTED_ERROR.search(str(error)):
            raise


@torch.no_grad()
def check_architecture(model_type, class_name, directory):
    """Returns the outcome and its detail."""
    check_default_config(model_type, class_name, f"{directory}/default")
    config = create_tiny_config(getattr(transformers, class_name).config_class)
    config.architectures = [class_name]
    is_text_only = model_type in overrides.TEXT_ONLY
    has_image = class_name in VISION_CLASSES.values() and not is_text_only
    arguments = {"max_model_len": 64, "max_num_batched_tokens": 32, "skip_tokenizer_init": True}
    if has_image:
        vllm_class = registry.ModelRegistry.models[class_name].load_model_cls()
        placeholder = vllm_class.get_placeholder_str("image", 0)
        processor = save_processor(config, placeholder, directory)
        placeholder = placeholder or str(getattr(processor, "image_token", ""))
        if model_type == "blip-2":  # Its processors prepend the image's tokens.
            placeholder = ""
        limits = {"image": 1, "video": 0, "audio": 0}
        length = min(4096, getattr(config.get_text_config(), "max_position_embeddings", 4096))
        arguments = {"max_model_len": length, "limit_mm_per_prompt": limits}
    elif is_text_only:
        arguments["language_model_only"] = True
    model = create_model(getattr(transformers, class_name), config)
    save_model(model, directory)
    llm = LLM(directory, **ENGINE | arguments | overrides.ENGINES.get(model_type, {}))
    errors = list(compare_text(llm, model))
    if has_image:
        errors += compare_image(llm, model, processor, placeholder)
    if not all(error < TOLERANCE for error in errors):
        return "differs", " ".join(f"{error:.2g}" for error in errors)
    return "matches", "text and image" if has_image else "text only" if is_text_only else "text"


def run_in_fork(model_type, class_name, log_directory):
    result_path = log_directory / f"{model_type}.json"
    result_path.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as directory:
        if not (pid := os.fork()):
            log = os.open(result_path.with_suffix(".log"), os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
            os.dup2(log, 1), os.dup2(log, 2)
            signal.alarm(TIMEOUT_S)
            try:
                result = check_architecture(model_type, class_name, directory)
            except Exception as error:
                traceback.print_exc()
                frame = traceback.extract_tb(error.__traceback__)[-1]
                location = f"{'/'.join(Path(frame.filename).parts[-3:])}:{frame.lineno}"
                result = "crash", f"{location}: {type(error).__name__}: {error}"[:330]
                if match := UNSUPPORTED_ERROR.search(str(error)):
                    result = "refused", re.sub(r" with model_type=.*| \(\w+For\w+\)", "", match[1])
            result_path.write_text(json.dumps(result))
            os._exit(0)
        _, status = os.waitpid(pid, 0)
    return ["crash", f"wait status {status}"] if status else json.loads(result_path.read_text())


def main(log_directory, *model_types):
    from vllm.plugins import load_general_plugins

    import vllm_weft.plugin.cpu.worker  # noqa: F401

    load_general_plugins()
    import vllm.model_executor.models.transformers
    import vllm.v1.engine.core
    import vllm.v1.worker.cpu.standalone_model_runner  # noqa: F401

    registry._run_in_subprocess = lambda function: function()
    architectures = list_architectures()
    Path(log_directory).mkdir(parents=True, exist_ok=True)
    # vLLM collects garbage several times as it starts, which would take most of each fork's time.
    gc.freeze()
    gc.unfreeze = lambda: None
    for model_type in model_types or sorted(architectures.keys() - overrides.NOT_BUILT):
        result = run_in_fork(model_type, architectures[model_type], Path(log_directory))
        print(json.dumps([model_type, *result]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
