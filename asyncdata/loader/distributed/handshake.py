"""What ranks must agree on before a pass."""

import hashlib
import json

from asyncdata.errors import brief, redact
from asyncdata.loader.fingerprint import difference
from asyncdata.loader.state import State
from asyncdata.pipeline.chunks import Json

_ADVICE = {
    "seed": "Give every rank the same seed. Each still gets its own samples.",
    "epoch": "Load the state, and call set_epoch, on every rank. Join local states with merge_states first.",
    "step": "Load the same state on every rank.",
    "position": "Load the same state on every rank.",
    "lanes": "Give every rank the same workers and lanes, and load the same state.",
    "files": "Every rank must see the same files.",
}


def handshake(state: State, uneven: str | None, steps_per_epoch: int | None, prefetch: int) -> Json:
    place = state.place
    whole = place.at if place.rank is None else None
    terms = {
        "seed": state.seed,
        "uneven": uneven,
        "steps_per_epoch": steps_per_epoch,
        "epoch": state.epoch,
        "step": None if uneven == "allow" else state.step,
        "lanes": place.lanes,
        "position": whole and hashlib.blake2b(json.dumps(sorted(whole.items())).encode()).hexdigest()[:12],
        # Ranks may each have a copy of the files, made at another time or in another place.
        "files": [{name: data[name] for name in ("count", "bytes", "hash")} for data in place.data],
    }
    return {"pipeline": state.pipeline, "terms": terms, "prefetch": prefetch}


def failure(rank: int, error: BaseException) -> str:
    return f"Rank {rank} has failed with {type(error).__name__}: {redact(str(error))[:500]}"


def judge(handshakes: dict[int, Json]) -> int | str:
    """The most that any rank runs ahead, or what is wrong. A rank that has failed sends text."""
    for _, theirs in sorted(handshakes.items()):
        if isinstance(theirs, str):
            return theirs
    ours = handshakes[0]
    for rank, theirs in sorted(handshakes.items()):
        if found := difference(theirs["pipeline"], ours["pipeline"], f"on rank {rank}", "on rank 0"):
            return f"The ranks disagree on the pipeline: {found}."
        for name, value in ours["terms"].items():
            if (other := theirs["terms"][name]) != value:
                return (
                    f"The ranks disagree on the {name}: {brief(other)} on rank {rank}, and {brief(value)} on "
                    f"rank 0. {_ADVICE.get(name, 'Give every rank the same.')}"
                )
    return int(max(theirs["prefetch"] for theirs in handshakes.values()))
