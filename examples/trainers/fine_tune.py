"""Fine-tune a tiny Llama on packed chats with transformers' Trainer, SIGKILL it, and resume it.

    python examples/trainers/fine_tune.py

It downloads nothing. For a real job, load the tokenizer and the model with `from_pretrained`.
"""

import json
import os
import random
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import tokenizers
import torch
import transformers

import asyncdata as ad
from asyncdata.integrations.transformers import Trainer

STEPS, SAVE_STEPS, KILL_STEP = 30, 10, 17
WORDS = [*"0123456789", "sort", "user", "assistant", "<start>", "<end>"]
TEMPLATE = (
    "{% for message in messages %}<start>{{ message.role }} {{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant {% endif %}"
)


def write_chats(path: Path) -> None:
    rng = random.Random(0)
    with path.open("w") as file:
        for _ in range(2000):
            messages = []
            for _ in range(rng.randint(1, 3)):
                digits = rng.choices(WORDS[:10], k=rng.randint(2, 8))
                messages.append({"role": "user", "content": " ".join(["sort", *digits])})
                messages.append({"role": "assistant", "content": " ".join(sorted(digits))})
            print(json.dumps({"messages": messages}), file=file)


def make_tokenizer() -> transformers.PreTrainedTokenizerFast:
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, bos_token="<start>", eos_token="<end>", chat_template=TEMPLATE
    )


def make_model() -> transformers.LlamaForCausalLM:
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(WORDS), **sizes))


class Kill(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs) -> None:
        if state.global_step == KILL_STEP:
            os.kill(os.getpid(), signal.SIGKILL)


def train(chats: Path, folder: Path, kill: bool = False) -> torch.nn.Module:
    """It goes on from the last checkpoint in `folder`, if there is one."""
    pipeline = (
        ad.read(chats)
        | ad.shuffle(500)
        | ad.tokenize(make_tokenizer(), field="messages")
        | ad.pack(128, split=False, buffer=100)
        | ad.batch(2)
        | ad.collate(ad.varlen_collate)
    )
    arguments = transformers.TrainingArguments(
        str(folder), max_steps=STEPS, save_steps=SAVE_STEPS, learning_rate=3e-3, use_cpu=True, report_to=[]
    )
    folder.mkdir(exist_ok=True)
    with ad.Loader(pipeline) as loader:
        trainer = Trainer(make_model(), arguments, train_dataset=loader, callbacks=[Kill()] if kill else [])
        trainer.train(transformers.trainer_utils.get_last_checkpoint(folder))
    return trainer.model


def main(folder: Path) -> None:
    write_chats(chats := folder / "chats.jsonl")
    unbroken = train(chats, folder / "unbroken")
    if subprocess.run([sys.executable, __file__, chats, folder / "killed"]).returncode != -signal.SIGKILL:
        raise SystemExit("The second run ended before it was killed.")
    print(f"Killed at step {KILL_STEP}, leaving {', '.join(os.listdir(folder / 'killed'))}")
    resumed = train(chats, folder / "killed")
    if not all(map(torch.equal, unbroken.parameters(), resumed.parameters())):
        raise SystemExit("The weights differ.")
    print(f"Resumed to the same weights after {STEPS} steps")


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1:]:
        train(*map(Path, sys.argv[1:]), kill=True)
    else:
        with tempfile.TemporaryDirectory() as name:
            main(Path(name))
