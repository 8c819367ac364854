"""Closing a user's iterator when it is a generator. Other kinds, such as open files, are theirs."""

import inspect
from contextlib import AbstractAsyncContextManager, AbstractContextManager, aclosing, closing, nullcontext


def finishing(iterator: object) -> AbstractContextManager[object]:
    if inspect.isgenerator(iterator):
        return closing(iterator)
    return nullcontext()


def afinishing(iterator: object) -> AbstractAsyncContextManager[object]:
    if inspect.isasyncgen(iterator):
        return aclosing(iterator)
    return nullcontext()
