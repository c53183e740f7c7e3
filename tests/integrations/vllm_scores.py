"""Run as a script: prints what vLLM makes of each folder, as one line of JSON. It never imports hf_w8a8 itself."""

import gc
import json
import sys

IDS = [3 + 7 * place * place % 90 for place in range(48)]
SMALL = {"max_model_len": 64, "kv_cache_memory_bytes": 32 << 20, "gpu_memory_utilization": 0.1}


def scores(folder, options):
    from vllm import LLM, SamplingParams

    engine = LLM(folder, **{"dtype": "float32", "enforce_eager": True, "skip_tokenizer_init": True} | SMALL | options)
    settings = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0, detokenize=False)
    (answer,) = engine.generate({"prompt_token_ids": IDS}, settings, use_tqdm=False)
    return [each[token].logprob for each, token in zip(answer.prompt_logprobs[1:], IDS[1:], strict=True)]


if __name__ == "__main__":
    from transformers import CONFIG_MAPPING
    from vllm.distributed import cleanup_dist_env_and_memory

    results = {}
    for folder in sys.argv[2:]:
        try:
            result = {"scores": scores(folder, json.loads(sys.argv[1]))}
        except (ValueError, NotImplementedError) as error:
            result = {"error": str(error)}
        ours = "internlm2" in CONFIG_MAPPING and CONFIG_MAPPING["internlm2"].__module__.startswith("hf_w8a8")
        results[folder] = result | {"imported": "hf_w8a8" in sys.modules, "stand_ins": ours}
        gc.collect()  # an engine with worker processes may abort if it ends with the interpreter
        cleanup_dist_env_and_memory()
    print("\nRESULTS", json.dumps(results))
