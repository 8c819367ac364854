"""Chat templates and packed rows, with transformers. The nox session `trainers` runs these."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from resuming import check_every_save_point

import asyncdata as ad

pytestmark = pytest.mark.timeout(900)

PROMPT = "{% if add_generation_prompt %}<go>assistant\n{% endif %}"
CHATML = "{{ bos_token }}{% for m in messages %}<go>{{ m.role }}\n{{ m.content }}</s>;{% endfor %}" + PROMPT
TEMPLATES = {
    "plain": (CHATML, "a</s>;s é</s>;"),
    "tagged": (
        "{{ bos_token }}{% for m in messages %}<go>{{ m.role }}:{% if m.role == 'assistant' %}"
        "{% generation %}{{ m.content }}</s>{% endgeneration %}"
        "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}",
        "a</s>s é</s>",
    ),
    "no prompt": ("<s>{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}", "a;s é;</s>"),
    "last turn apart": (
        "<s>{% for m in messages %}<go>{{ m.role }}\n"
        "{{ '<think></think>' if loop.last and m.role == 'assistant' }}{{ m.content }}</s>;{% endfor %}"
        + PROMPT,
        "a</s>s é</s>",
    ),
    "closed at the end": (CHATML.replace("{% endif %}", "{% else %}</s>{% endif %}"), "a</s>s é</s>"),
}
CHAT = [
    {"role": "system", "content": "be brief"},
    {"role": "user", "content": "say a"},
    {"role": "assistant", "content": "a"},
    {"role": "user", "content": "and?"},
    {"role": "assistant", "content": "s é"},
]


def tokenizer(template=CHATML):
    """One token for each byte. It puts a BOS before plain text."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({each: n for n, each in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(["<s>", "</s>", "<go>"])
    inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=template
    )


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("options", [{}, {"field": "messages"}, {"into": "input_ids"}], ids=str)
@pytest.mark.parametrize("name", TEMPLATES)
def test_only_the_assistants_tokens_are_learned(name, options, split, tmp_path):
    template, learned = TEMPLATES[name]
    words = tokenizer(template)
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": CHAT}))
    [block] = ad.read(tmp_path / "a.jsonl") | ad.tokenize(words, **options) | ad.pack(200, split=split, pad=0)
    ids, labels = block["input_ids"], block["labels"]
    end = "</s>" if name == "no prompt" else ""  # It writes no token that ends a turn.
    assert words.decode(ids[ids != 0]) == words.apply_chat_template(CHAT, tokenize=False) + end
    assert words.decode(labels[labels != -100]) == learned


def marked(template, messages):
    """The chat's text, with brackets round what is learned."""
    words = tokenizer(template)
    [row] = ad.items([messages]) | ad.tokenize(words)
    runs = np.split(row["input_ids"], np.flatnonzero(np.diff(row["assistant_masks"], prepend=0)))
    return "".join(f"[{text}]" if n % 2 else text for n, text in enumerate(map(words.decode, runs)))


OPEN = "{% for m in messages %}<go>{{ m.role[0] }}:{{ m.content }}{% endfor %}"
SHORT_PROMPT = "{% if add_generation_prompt %}<go>a:{% endif %}"


@pytest.mark.parametrize(
    ("template", "messages", "wanted"),
    [
        (OPEN + SHORT_PROMPT, CHAT[1:], "<go>u:say a<go>a:[a<go>]u:and?<go>a:[s é</s>]"),
        (OPEN, CHAT[1:], "<go>u:say a<go>a:[a<go>]u:and?<go>a:[s é</s>]"),
        (OPEN + SHORT_PROMPT, CHAT[1:4], "<go>u:say a<go>a:[a<go>]u:and?</s>"),
        (OPEN + SHORT_PROMPT, [CHAT[1], CHAT[2] | {"content": ""}], "<go>u:say a<go>a:[</s>]"),
        (
            "Q:{{ messages[0].content }}{% generation %}{{ messages[1].content }}{% endgeneration %}",
            CHAT[1:3],
            "Q:say a[a</s>]",
        ),
    ],
)
def test_a_stop_is_learned_though_the_template_ends_no_turn(template, messages, wanted):
    assert marked(template, messages) == wanted


def test_a_chat_that_nothing_can_end_is_refused():
    words = tokenizer(OPEN)
    words.eos_token = None
    with pytest.raises(ValueError, match="eos_token"):
        list(ad.items([CHAT]) | ad.tokenize(words))


def test_reasoning_and_calls_are_learned_where_the_last_turn_is_written_apart():
    def template(thinks, end=""):
        return (
            "{% for m in messages %}<go>{{ m.role[0] }}:{% if m.role == 'assistant' and " + thinks + " %}"
            "({{ m.reasoning_content }}){% endif %}{{ m.content or m.tool_calls[0] }}</s>{% endfor %}"
            "{% if add_generation_prompt %}<go>a:{% else %}" + end + "{% endif %}"
        )

    thought = CHAT[2] | {"reasoning_content": "hm"}
    call = [CHAT[1], {"role": "assistant", "tool_calls": ["f"]}, {"role": "tool", "content": "3"}, CHAT[2]]
    last = template("loop.last")
    assert marked(last, call) == "<go>u:say a</s><go>a:[f</s>]<go>t:3</s><go>a:[()a</s>]"
    assert marked(last, [*CHAT[1:4], thought]).endswith("<go>a:[a</s>]<go>u:and?</s><go>a:[(hm)a</s>]")
    assert marked(template("false", "</s>"), call).endswith("<go>a:[f</s>]<go>t:3</s><go>a:[a</s></s>]")
    with pytest.raises(ValueError, match="rewrites"):
        marked(last, [CHAT[1], thought, CHAT[3], thought])


@pytest.mark.parametrize("ending", ["_input_ids", ""])
def test_each_chat_of_a_pair_keeps_its_own_mask(ending):
    words, rows = tokenizer(), ad.items([{"chosen": CHAT[:n], "rejected": CHAT[1:3]} for n in (5, 3)])
    for side in ("chosen", "rejected"):
        rows = rows | ad.tokenize(words, field=side, into=side + ending)
    batch = ad.pad_collate(list(rows), pad=9)
    for side, wanted in {"chosen": "a</s>;s é</s>;a</s>;", "rejected": "a</s>;a</s>;"}.items():
        assert words.decode(batch[side + ending][batch[f"{side}_assistant_masks"] != 0]) == wanted


def test_tool_calls_are_learned_and_their_results_are_not():
    words = tokenizer(
        "{{ tools[0].name }}" + CHATML.replace("m.content", "m.content or m.tool_calls[0].name")
    )
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "add"}]}
    messages = [CHAT[1], call, {"role": "tool", "content": "3", "tool_calls": None}, CHAT[2]]
    [row] = ad.items([{"messages": messages, "tools": [{"name": "sum"}]}]) | ad.tokenize(words)
    assert words.decode(row["input_ids"]).startswith("sum<s>")
    assert words.decode(row["input_ids"][row["assistant_masks"] == 1]) == "add</s>;a</s>;"


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        (None, CHAT, "has none"),
        (CHATML, CHAT[:2], "No message has the role 'assistant'"),
        (CHATML, [{"from": "gpt", "value": "a"}], "'role' and 'content'"),
        (CHATML, [CHAT[1], CHAT[2] | {"weight": 0}], "'weight'"),
        (CHATML.replace("m.content", "m.content if loop.last else m.content | upper"), CHAT, "rewrites"),
        (CHATML + "{% generation %}{% endgeneration %}", CHAT, "none of"),
        ("{% generation %}" + CHATML + "{% endgeneration %}", CHAT, "all of"),
    ],
)
def test_an_unsound_mask_is_refused(template, messages, message):
    with pytest.raises((TypeError, ValueError), match=message):
        list(ad.items([{"messages": messages}]) | ad.tokenize(tokenizer(template)))


def test_texts_and_chats_mix_and_a_bad_chat_can_be_skipped():
    rows = [{"text": "ab", "messages": None}, {"messages": CHAT[:2]}, {"text": None, "messages": CHAT}, CHAT]
    text, *chats = ad.items(rows) | ad.tokenize(tokenizer(), on_error=ad.Skip(max_fraction=1))
    assert (len(text), [chat["assistant_masks"].sum() for chat in chats]) == (3, [9, 9])


def test_whole_texts_end_with_one_eos_and_chats_with_their_templates_end():
    words, rows = tokenizer(), [{"text": "ab"}, {"text": "c</s>"}, {"messages": CHAT[1:3]}]
    [block] = ad.items(rows) | ad.tokenize(words) | ad.pack(60, split=False, pad=0)
    chat = words.apply_chat_template(CHAT[1:3], tokenize=False)
    assert words.decode(block["input_ids"][block["input_ids"] != 0]) == f"<s>ab</s><s>c</s>{chat}"


@pytest.mark.parametrize("split", [True, False])
def test_a_state_tells_the_default_eos_from_a_named_one_which_chats_get_too(split):
    chats = ad.items([CHAT] * 3) | ad.tokenize(words := tokenizer())
    default, named = (chats | ad.pack(99, split=split, eos=eos) for eos in ("auto", words.eos_token_id))
    with pytest.raises(ad.StateError, match="eos_after_chats"):
        ad.Loader(named).load_state_dict(ad.Loader(default).state_dict())


def test_the_date_in_a_template_never_changes():
    words = tokenizer("{{ strftime_now('%Y-%m-%d') }}" + CHATML)
    [row] = ad.items([CHAT]) | ad.tokenize(words)
    assert words.decode(row["input_ids"]).startswith("2025-01-01")


def chats(template):
    rows = [{"messages": [CHAT[1], {"role": "assistant", "content": "x" * n}]} for n in range(20)]
    blocks = ad.items(rows) | ad.tokenize(tokenizer(template)) | ad.pack(100, split=False, buffer=6)
    return blocks | ad.map(lambda block: block["labels"].tolist())


def test_a_state_resumes_with_its_own_template_alone():
    blocks = check_every_save_point(chats(CHATML))
    with ad.Loader(chats(CHATML), workers=1) as loader:
        assert next(iter(loader)) == blocks[0]
        state = loader.state_dict()
    with pytest.raises(ad.StateError, match="chat_template"), ad.Loader(chats(CHATML + "!")) as loader:
        loader.load_state_dict(state)


def test_a_state_that_has_used_no_template_loads_beside_one():
    with ad.Loader(ad.items(["a", "bc"]) | ad.tokenize(tokenizer(None))) as loader:
        next(iter(loader))
        state = loader.state_dict()
    with ad.Loader(ad.items(["a", "bc"]) | ad.tokenize(tokenizer())) as loader:
        loader.load_state_dict(state)
        assert list(map(len, loader)) == [3]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_the_loss_on_packed_rows_is_that_on_the_same_rows_unpacked(attention):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=50, initializer_range=0.5, attn_implementation=attention, **sizes
    )
    model, rng = transformers.LlamaForCausalLM(config), np.random.default_rng(0)
    rows = [
        {"input_ids": rng.integers(1, 50, size), "loss_mask": np.arange(size) >= size // 4}
        for size in [9, 1, 14, 3, 22, 7, 2, 11]
    ]
    blocks = list(ad.items(rows) | ad.pack(32, split=False))

    def loss(batch, **more):
        return model(**batch | more).loss.item()

    padded = ad.pad_collate(rows)
    del padded["loss_mask"]
    wanted = pytest.approx(loss(padded), rel=1e-5)
    assert loss(ad.varlen_collate(rows)) == wanted
    assert loss(ad.varlen_collate(blocks)) == wanted
    assert loss(torch.utils.data.default_collate(blocks), use_cache=False) == wanted
    assert loss(ad.varlen_collate(blocks), use_cache=True) != wanted


def test_the_example_is_killed_and_resumes(tmp_path):
    command = [sys.executable, Path(__file__).parents[2] / "examples/trainers/fine_tune.py"]
    env = {**os.environ, "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stderr[-5000:]
    assert "Killed at step 17, leaving checkpoint-10" in done.stdout
    assert "Resumed to the same weights" in done.stdout
