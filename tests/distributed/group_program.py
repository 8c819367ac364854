"""What each process runs: `checks FOLDER` on 8 ranks, or `exit` on any number."""

import faulthandler
import sys
import warnings
from datetime import timedelta

import group_checks as checks
import torch.distributed as dist
from group_jobs import PATIENCE, ProcessJob, member_of
from torch.distributed.device_mesh import DeviceMesh

import asyncdata as ad


def check_mesh(job):
    """The first four ranks form the mesh."""
    mesh = DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=("dp", "tp"))

    def work(member):
        pipeline = ad.items(range(41), shuffle=True) | ad.shuffle(5) | ad.batch(2)
        with ad.Loader(pipeline, group=mesh["dp"], uneven="repeat") as loader:
            return member.train(loader, 4), loader.state_dict(), member.train(loader), len(loader)

    results = job.run(4, work)
    assert results[0] == results[1] != results[2] == results[3]
    assert checks.fresh([results[0][2], results[2][2]]) == list(range(41))
    assert len(results[0][2]) == results[0][3] == 11


def check_all(folder):
    job = ProcessJob()
    for size, name in [(2, "two.tar"), (3, "hollow.tar"), (4, "one.tar"), (8, "few.tar"), (8, "filter")]:
        checks.check_endings(job, size, *checks.source(name, folder))
    checks.check_resizes(job, [2, 3], [2], *checks.source("filter", folder), workers=1)
    for size, then in [(2, 3), (3, 8), (8, 2)]:
        checks.check_resizes(job, [4, size, then], [2, 2], checks.numbers(101), list(range(101)))
        checks.check_resizes_with_steps_per_epoch(job, size)
    checks.check_resize_among_repeats(job, 3, folder)
    checks.check_every_state(job, 3, checks.numbers(13), uneven="repeat")
    checks.check_late_states(job, 4)
    checks.check_validation_within_training(job, 3)
    checks.check_async(job, 4)
    check_mesh(job)
    for make, text in checks.refusals(folder).values():
        checks.check_refused(job, 4, make, text)
    checks.check_foreign_state(job, 3)
    checks.check_failure(job, 4)
    checks.check_leaving(job, 3, 0)
    checks.check_late_rank(job, 3, 2)


def leave_open():
    """Loaders of the default group, in each condition that a program may end with."""
    member = member_of(dist.group.WORLD)
    done, broken, held = (ad.Loader(checks.numbers(99), uneven="repeat") for _ in range(3))
    endless = ad.Loader(checks.numbers(9), steps_per_epoch=3)
    batches = iter(held)
    assert len(member.train(done)) == len(done)
    member.train(broken, 2)
    member.train(endless)
    next(batches)
    member.meet()
    return done, broken, batches, endless


if __name__ == "__main__":
    faulthandler.dump_traceback_later(4 * PATIENCE, exit=True)
    warnings.filterwarnings("ignore", "asyncdata. With . lanes")
    dist.init_process_group("gloo", timeout=timedelta(seconds=2 * PATIENCE))
    if sys.argv[1] == "checks":
        check_all(sys.argv[2])
    loaders = leave_open()
    dist.destroy_process_group()
    sys.stdout.write("finished\n")
