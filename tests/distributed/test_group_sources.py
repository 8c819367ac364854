"""Every rank of a group knows what the whole job's sources have given."""

import pytest
from group_jobs import ThreadJob

import asyncdata as ad


@pytest.mark.parametrize("options", [{}, {"global_batch": 4, "lanes": 2}])
def test_lanes_that_end_early_are_counted(options):
    sources = {"few": ad.items(range(30)) | ad.filter(lambda n: n % 2), "all": ad.items(range(9))}
    pipeline = ad.mix(sources, ad.Schedule({0: [1, 1], 8: [3, 1]}), until="each_once") | ad.batch(2)

    def work(member):
        with member.loader(pipeline, uneven="repeat", **options) as loader:
            member.train(loader)
            member.train(loader, 6)
            state = loader.state_dict()
            member.meet()
        with member.loader(pipeline, state, uneven="repeat", **options) as loader:
            member.train(loader)
            return [(each.items, each.epochs) for each in loader.stats().sources]

    assert ThreadJob().run(2, work) == [[(30, 2), (18, 2)]] * 2
