"""Which `storage_options` each store takes. One that no store would use is refused, never ignored."""

import difflib
import inspect
from collections.abc import Iterable, Mapping
from typing import Any

from asyncdata.errors import StorageError, brief
from asyncdata.storage.file import is_local, scheme_of
from asyncdata.storage.transfer import Transfer

_STORES = {
    "s3a": "s3",
    "gcs": "gs",
    "abfs": "az",
    "abfss": "az",
    "http": "https",
    "local": "file",
    "": "file",
}


def _names(text: str, inner: str = "") -> frozenset[str]:
    return frozenset([*text.split(), *(f"client_kwargs.{name}" for name in inner.split())])


_TUNING = _names(
    "asynchronous batch_size block_size cache_options cache_type expand_info listings_expiry_time loop "
    "max_paths skip_instance_cache use_listings_cache"
)
"""fsspec's options for its own caches and loop. They say nothing of where the data is, or of who asks."""
_TAKEN = {
    "file": _names("auto_mkdir"),
    "https": _names("headers proxy ssl", "headers proxy ssl"),
    "hf": _names("endpoint proxy ssl token", "proxy ssl"),
    "s3": _names(
        "anon cache_regions config_kwargs default_block_size default_cache_type default_fill_cache "
        "endpoint_url fixed_upload_size key local_expiry_check max_concurrency password profile "
        "requester_pays s3_additional_kwargs secret session token use_ssl username version_aware",
        "api_version aws_access_key_id aws_account_id aws_secret_access_key aws_session_token endpoint_url "
        "region_name use_ssl verify",
    ),
    "gs": _names(
        "access cache_timeout check_connection consistency default_location endpoint_url project "
        "requester_pays requests_timeout secure_serialize session_kwargs timeout token version_aware"
    ),
    "az": _names(
        "account_host account_key account_name anon assume_container_exists blocksize client_id "
        "client_secret connection_string connection_timeout credential default_cache_type "
        "default_fill_cache location_mode max_concurrency read_timeout request_session sas_token "
        "socket_timeout tenant_id timeout version_aware "
        # adlfs passes these on to DefaultAzureCredential.
        "additionally_allowed_tenants authority managed_identity_client_id process_timeout "
        "workload_identity_client_id workload_identity_tenant_id"
    )
    | {
        f"exclude_{way}_credential"
        for way in _names(
            "broker cli developer_cli environment interactive_browser managed_identity powershell "
            "shared_token_cache visual_studio_code workload_identity"
        )
    },
}
_AMBIGUOUS = {"token", "endpoint", "endpoint_url"}
_ALIKE = ("s3", "gs", "hf")
"""The stores that each mean something of their own by those names."""
_APART = "Put each store's options under its scheme, as in {'s3': {...}, 'hf': {...}}"


def store_of(url: str) -> str:
    """The usual one among the schemes that name a URL's kind of store."""
    return _usual(scheme_of(url))


def is_built_in(store: str) -> bool:
    return store in _TAKEN


def check_access(stage: str, options: Any, transfer: Any, urls: Iterable[str] = ()) -> dict[str, Any] | None:
    """Check `storage_options` and `transfer` for the stores of `urls`, and return a copy of the former."""
    if not isinstance(options, Mapping | None):
        raise TypeError(f"{stage}'s storage_options must be a dict, not a {type(options).__name__}.")
    if not isinstance(transfer, Transfer | None):
        raise TypeError(f"{stage}'s transfer must be an asyncdata.Transfer, not {brief(transfer)}.")
    check_options(stage, options or {}, urls)
    return None if options is None else dict(options)


def check_options(stage: str, options: Mapping[str, Any], urls: Iterable[str], others: bool = False) -> None:
    """Raise for an option that none of the stores of `urls` takes.

    `others` says that any built-in store may be read too. Local files need no options, so with those
    alone, a program may keep the ones for its bucket.
    """
    if not options:
        return
    stores = {store_of(url) for url in urls if not is_local(url)}
    if others or not stores:
        stores.update(_TAKEN)
    shared, apart = _split(options, stores)
    _check(f"{stage}'s storage_options", shared, stores)
    for store, own in apart.items():
        _check(f"{stage}'s storage_options[{store!r}]", own, {store})


def options_for(url: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `options` that are meant for the store of `url`."""
    store = store_of(url)
    shared, apart = _split(options, {store})
    if not is_built_in(store):
        names, is_open = _signature(store)
        return {name: shared[name] for name in shared if is_open or name in names} | apart.get(store, {})
    taken, given = _TAKEN[store] | _TUNING, set(_flat(shared))
    foreign = (given - taken) & {name for other in _ALIKE for name in _TAKEN[other]}
    if store in _ALIKE and foreign and given & _AMBIGUOUS:
        raise StorageError(
            f"{store}:// has no storage option {min(foreign)!r}{_suggestion(min(foreign), taken)}, so "
            f"{min(given & _AMBIGUOUS)!r} may be meant for another store. {_APART}"
        )
    own = {name: value for name, value in shared.items() if name in taken}
    inner = shared.get("client_kwargs") or {}
    if inner := {name: value for name, value in inner.items() if f"client_kwargs.{name}" in taken}:
        own["client_kwargs"] = inner
    return own | apart.get(store, {})


def is_token_unclear(store: str, options: Mapping[str, Any]) -> bool:
    """Whether `store` would be sent a `token` that may as well be another store's."""
    if store not in _ALIKE or options.get("token") in (None, True, False, "anon"):
        return False
    others = (_TAKEN[other] for other in _ALIKE if other != store)
    return _TAKEN[store].difference(*others).isdisjoint(_flat(_split(options, {store})[0]))


def _usual(scheme: str) -> str:
    return _STORES.get(scheme, scheme)


def _split(options: Mapping[str, Any], stores: set[str]) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """The options for any store, and those that stand under a scheme."""
    shared: dict[str, Any] = {}
    apart: dict[str, dict[str, Any]] = {}
    for name, value in options.items():
        if isinstance(value, Mapping) and (is_built_in(store := _usual(name)) or store in stores):
            apart.setdefault(store, {}).update(value)
        else:
            shared[name] = value
    return shared, apart


def _flat(options: Mapping[str, Any]) -> list[str]:
    inner = [f"client_kwargs.{name}" for name in options.get("client_kwargs") or ()]
    return [*(str(name) for name in options if name != "client_kwargs"), *inner]


def _check(what: str, options: Mapping[str, Any], stores: set[str]) -> None:
    taken: set[str] = set()
    any_open = False
    for store in stores:
        names, is_open = (_TAKEN[store], False) if is_built_in(store) else _signature(store)
        taken, any_open = taken | names, any_open or is_open
    for name in _flat(options):
        if name in taken or name in _TUNING or name.partition(".")[0] in taken:
            continue
        # A filesystem that hands its options on may know any name, so only a near miss is surely wrong.
        if not any_open or difflib.get_close_matches(name, taken, cutoff=0.85):
            hint = _suggestion(name, taken)
            known = "" if hint or len(stores) > 1 else f" It takes: {', '.join(sorted(taken)) or 'none'}."
            whose = f"{min(stores)}:// does not take" if len(stores) == 1 else "no store takes"
            raise ValueError(f"{what} has {name!r}, which {whose}{hint}.{known}")


def _suggestion(name: str, taken: Iterable[str]) -> str:
    by_end = {each.rpartition(".")[2]: each for each in sorted(taken, key=lambda each: "." not in each)}
    close = difflib.get_close_matches(name.rpartition(".")[2].lower(), by_end, 1)
    return f" (did you mean {by_end[close[0]]!r}?)" if close else ""


def _signature(protocol: str) -> tuple[frozenset[str], bool]:
    """The arguments of one of fsspec's filesystems, and whether it may use others too."""
    import fsspec

    try:
        kind = fsspec.get_filesystem_class(protocol)
    except (ImportError, ValueError):  # Reading says what is missing.
        return frozenset(), True
    makers = [vars(base)["__init__"] for base in kind.__mro__ if "__init__" in vars(base)]
    bases = ("fsspec.spec", "fsspec.asyn", "builtins")
    own = [
        list(inspect.signature(maker).parameters.values())[1:]
        for maker in makers
        if getattr(maker, "__module__", "builtins") not in bases
    ]
    named = (each for one in own for each in one if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL))
    is_open = bool(own) and any(each.kind is each.VAR_KEYWORD for each in own[0])
    return frozenset(each.name for each in named), is_open and protocol != "memory"  # That one drops them.
