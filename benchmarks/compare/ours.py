"""Each workload in asyncdata, with default settings."""

import asyncdata as ad
from benchmarks.compare import work
from benchmarks.compare.corpus import BUCKET, Corpus


def loader(workload: str, corpus: Corpus, engine: str) -> ad.Loader:
    transfer = ad.Transfer(engine=engine)
    batch, shuffle = ad.batch(work.BATCH), ad.shuffle(work.SHUFFLE)

    def shuffled(name: str) -> ad.Pipeline:
        return ad.read(f"s3://{BUCKET}/{name}/", shuffle_files=True, transfer=transfer) | shuffle

    match workload:
        case "loose":
            objects = ad.files(f"s3://{BUCKET}/loose/", transfer=transfer)
            return ad.Loader(objects | ad.fetch(transfer=transfer) | batch)
        case "jpeg":
            decoded = shuffled("images") | ad.map(work.decode, concurrency=work.CORES)
            return ad.Loader(decoded | batch | ad.collate(work.stack))
        case "tokens":
            ids = ad.read(f"s3://{BUCKET}/jsonl/", transfer=transfer) | ad.tokenize(work.tokenizer(corpus))
            return ad.Loader(ids | ad.pack(work.BLOCK, eos=work.END_OF_TEXT) | batch)
        case "overhead":
            numbers = ad.items(range(corpus.scaled(work.INTEGERS)))
            return ad.Loader(numbers | ad.map(work.increment) | shuffle | batch)
        case _:
            return ad.Loader(shuffled(workload) | batch)
