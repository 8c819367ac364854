"""The pipelines of `saved_states/tokens-1/`, whose states count tokens that are no longer given.

The release that saved them ran this file. Never change a case.
"""

import json
from pathlib import Path

import tokenizers

import asyncdata as ad

SAVED = Path(__file__).with_name("saved_states") / "tokens-1" / "states.json"
BOS, EOS, PAD = 1, 2, 0
WORDS = ["<unk>", "<s>", "</s>", *(f"w{n}" for n in range(3, 400))]


def llama_like(ends=False):
    """Word `wn` has the id n. It adds `<s>`, and with `ends` also `</s>`."""
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    first, last = ({"SpecialToken": {"id": word, "type_id": 0}} for word in WORDS[1:3])
    text, other = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    spec = {
        "version": "1.0",
        "added_tokens": [{"id": n, "content": WORDS[n], "special": True, **flags} for n in (BOS, EOS)],
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [first, text, last][: 2 + ends],
            "pair": [first, text, other],
            "special_tokens": {
                WORDS[n]: {"id": WORDS[n], "ids": [n], "tokens": [WORDS[n]]} for n in (BOS, EOS)
            },
        },
        "model": {"type": "WordLevel", "vocab": {w: n for n, w in enumerate(WORDS)}, "unk_token": "<unk>"},
    }
    return tokenizers.Tokenizer.from_str(json.dumps(spec))


def labels(block):
    return block["labels"].tolist()


def cases():
    documents = [list(range(10 * n, 10 * n + 3 + n % 7)) for n in range(1, 13)]
    texts = [" ".join(WORDS[n] for n in ids) for ids in documents]
    clean, chats = (
        ad.items([head + text for text in texts]) | ad.tokenize(llama_like()) for head in ("", "<s>")
    )
    padded = ad.items(
        [
            {"input_ids": [PAD, PAD, *ids, PAD], "attention_mask": [0, 0, *[1] * len(ids), 0]}
            for ids in documents
        ]
    )
    blocks = ad.pack(4, eos=EOS) | ad.map(labels)
    mixture = ad.mix([chats, ad.items([[399]] * 30)], [1, 1], until="each_once", size=len)
    return {
        "clean": clean | blocks,
        "clean-shuffled": clean | blocks | ad.shuffle(3),
        "chats": chats | blocks,
        "chats-shuffled": chats | blocks | ad.shuffle(3),
        "chats-mixed": mixture | ad.shuffle(4) | blocks,
        "chats-bucketed": chats
        | ad.bucket(20, buffer=6)
        | ad.map(lambda rows: [int(n) for row in rows for n in row]),
        "chats-windows": chats
        | ad.flat_map(lambda ids: [ids[n : n + 2].tolist() for n in range(0, len(ids), 2)]),
        "chats-filtered": chats
        | ad.filter(lambda ids: len(ids) < 8)
        | ad.shuffle(3)
        | ad.map(lambda ids: ids.tolist()),
        "padded": padded | blocks,
        "padded-shuffled": padded | blocks | ad.shuffle(3),
        "mix": ad.mix([ad.items(documents), ad.items([[399]] * 30)], [1, 1], until="each_once", size=len),
    }


if __name__ == "__main__":
    saved = {}
    for name, pipeline in cases().items():
        with ad.Loader(pipeline, lanes=3 if name == "mix" else 1) as loader:
            batches, states = zip(*((batch, loader.state_dict()) for batch in loader), strict=True)
        saved[name] = {"batches": batches, "states": states[:6]}
    SAVED.write_text(json.dumps(saved) + "\n")
