"""Published data sets, read by their own manifests.

A layout is a module with one function, `async def find(request: Request) -> Data | None`, and a place in
`source.LAYOUTS`. They are asked in order, and the first that knows the folder answers. One that does not
know it returns None after as few requests as it can. One that knows it and cannot honour all that it says,
or the `config`, `split` or `format` that was asked for, raises a `FormatError`.

- `request.root` looks at the folder. Names are literal and relative, and it refuses those that lead outside.
- `Data.files` is read like any of `read`'s listings, in its order.
- `Data.format_of` gives each file its own `Format`. It is pickled for workers, and called often, so it does
  no I/O. Files with the same ending must have the same kind of `blocks`. `Records` keys an index by the
  format's `repr`, and needs an access for it in `formats.access`.
- `Data.identity` is a little JSON that a state keeps: whatever decides the samples, apart from the files'
  names, sizes and versions. Use `fingerprint` for anything long. A state with another identity is refused,
  unless that has a "table" and a "version". Such a snapshot is given to the layouts as `request.pinned`, and
  the loader stays with it in later epochs too. A copy of `Records` pins its original's identity likewise.
- `splits.choose` picks a config or split, or lists them. `splits.by_split` has the rules for files' names.

The Hub's layout comes last and takes any folder. It hands pictures and sounds on to `folders`.
"""
