"""TRL's trainers on a quantized model with LoRA, against the same run on the float model."""

import pytest
import transformers

from tests.support import commands, decoders
from tests.support.lora import config, twins

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
PROMPTS = [f"w{number} w{number + 1}" for number in range(4)]


def low_tokens(completion_ids, **_):
    return [-sum(ids) / len(ids) / 96 for ids in completion_ids]


METHODS = {
    "SFT": ({"completion": [" w7 w8 w9"] * 4}, {}, {}),
    "DPO": ({"chosen": [" w7 w8 w9"] * 4, "rejected": [" w20 w21"] * 4}, {}, {}),
    "GRPO": ({}, {"num_generations": 16, "max_completion_length": 2}, {"reward_funcs": low_tokens}),
}


def history(method, model, folder, key, batch=4, steps=8):
    transformers.set_seed(0)
    columns, options, own = METHODS[method]
    options = options | {"max_steps": steps, "learning_rate": 0.02, "per_device_train_batch_size": batch}
    settings = getattr(trl, f"{method}Config")(
        folder, **options, bf16=False, use_cpu=True, logging_steps=1, save_strategy="no", disable_tqdm=True
    )
    data, words = datasets.Dataset.from_dict({"prompt": PROMPTS} | columns), commands.tokenizer()
    trainer = getattr(trl, f"{method}Trainer")(
        model, args=settings, train_dataset=data, processing_class=words, peft_config=config(), **own
    )
    trainer.train()
    return [entry[key] for entry in trainer.state.log_history if key in entry]


@pytest.mark.parametrize("int8_head", [False, True])
@pytest.mark.parametrize("method", ["SFT", "DPO"])
def test_the_loss_falls_as_the_float_models_does(method, int8_head, tmp_path):
    ours, expected = (history(method, each, tmp_path, "loss") for each in twins(quantize_lm_head=int8_head))
    assert ours[-1] < 0.8 * ours[0] and ours == pytest.approx(expected, abs=0.05 * expected[0])


def test_grpo_raises_its_reward(tmp_path):
    rewards = history("GRPO", decoders.pair()[0], tmp_path, "reward", batch=64, steps=10)
    assert sum(rewards[-3:]) / 3 > rewards[0] + 0.1
