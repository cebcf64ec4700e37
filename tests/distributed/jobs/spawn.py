"""Lightning's ddp_spawn, which pickles the callback and starts the ranks itself."""

from tests.distributed.jobs import lit

if __name__ == "__main__":
    lit.fit("ddp_spawn", "ddp_spawn")
    lit.fit("ddp_spawn-unprofiled", "ddp_spawn", profiled=False)
