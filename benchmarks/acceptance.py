"""How many guesses are right when SmolLM2-360M edits a text.

It runs on the CPU. The answer is generated once, and each kind of guess is then played against it.
"""

import torch
from common import header, row, start
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from hf_w8a8 import W8A8Config
from hf_w8a8.generation.guessers import Lookup

NAME, GUESSES = "HuggingFaceTB/SmolLM2-{}-Instruct", 5
TASK = (
    "Correct the spelling mistakes in this text.\n\n"
    "The keeper of the lighthuose climbs the narow stairs every evening at dusk. He trims the wicks, polishes the "
    "graet lens and winds the clockwork that turns it. Far out on the watter, the sailors count the seconds betwen two "
    "flashes, and so they know where thier ship is."
)


def rounds(prompt, answer, guess):
    """The guesses made, those that were right, and the passes after the prompt's. `guess` is told what was new."""
    done, made, passes, guesses = 1, 0, 0, guess(prompt, answer[:1])
    while done < len(answer):
        right = next((at for at, token in enumerate(guesses) if answer[done + at : -1][:1] != [token]), len(guesses))
        new, made, passes = answer[done : done + right + 1], made + len(guesses), passes + 1
        guesses, done = guess(prompt + answer[:done], new), done + len(new)
    return made, len(answer) - 1 - passes, passes


def by_lookup(prompt):
    lookup = Lookup(torch.tensor([prompt]), GenerationConfig(prompt_lookup_num_tokens=GUESSES))

    def guess(text, new):
        was_keen = lookup.is_keen
        lookup.note(new, 0)
        return lookup.extend(torch.tensor([[0]]), GUESSES, None)[0, 1:].tolist() if was_keen and lookup.is_keen else []

    return guess


def by_draft(draft):
    return lambda text, new: draft.generate(torch.tensor([text + new]), max_new_tokens=GUESSES)[
        0, len(text + new) :
    ].tolist()


if __name__ == "__main__":
    start("cpu")
    model, draft = (
        AutoModelForCausalLM.from_pretrained(NAME.format(size), dtype=torch.float32, quantization_config=W8A8Config())
        for size in ("360M", "135M")
    )
    tokenizer, chat = AutoTokenizer.from_pretrained(NAME.format("360M")), [{"role": "user", "content": TASK}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True).input_ids
    answer = model.generate(torch.tensor([prompt]), max_new_tokens=128)[0, len(prompt) :].tolist()
    print(tokenizer.decode(answer))
    header(f"An answer of {len(answer)} tokens", "", "guesses", "right", "tokens a pass")
    for name, guess in {"prompt lookup": by_lookup(prompt), "SmolLM2-135M as the draft": by_draft(draft)}.items():
        made, right, passes = rounds(prompt, answer, guess)
        row(name, made, right, (len(answer) - 1) / passes)
