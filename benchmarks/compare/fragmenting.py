"""vLLM's scheduler, with a way to give every contender a fragmented cache."""

import random

from vllm.v1.core.sched.scheduler import Scheduler


class FragmentingScheduler(Scheduler):
    """Shuffles the free blocks on `POST /reset_prefix_cache`, as long and varied traffic would."""

    def reset_prefix_cache(self, *args, **kwargs):
        if succeeded := super().reset_prefix_cache(*args, **kwargs):
            pool = self.kv_cache_manager.block_pool
            blocks = pool.get_new_blocks(pool.get_num_free_blocks())
            random.shuffle(blocks)
            pool.free_blocks(blocks)
        return succeeded
