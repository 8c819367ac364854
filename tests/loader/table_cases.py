"""Partitioned Parquet files, whose rows make several windows. The paths are relative to this folder."""

import pyarrow.compute as pc

import asyncdata as ad

FOLDER = "saved_states/tables-1/pages"


def _first_ids(batch):
    return batch["id"][:3].tolist()


def cases():
    filters = [("lang", "in", {"en", "fr"}), ("id", ">", 19_995)]
    expression = (pc.field("id") > 5) & ~pc.field("lang").isin(["fr", "it"])
    batches = ad.Parquet(batch_rows=3000, filters=expression)
    return {
        "filters": ad.read(FOLDER, ad.Parquet(columns=["id", "lang"], filters=filters)),
        "batches": ad.read(FOLDER, batches) | ad.map(_first_ids),
        "shuffled batches": ad.read(FOLDER, batches, shuffle=True) | ad.map(_first_ids),
    }
