"""From options to ranks that are ready for a step. Whatever can be refused is refused before loading."""

import os
from collections.abc import Callable

from engine_proc.core.sizing import CacheSize, check_weights_fit, format_bytes, size_cache
from engine_proc.device import choose_device
from engine_proc.local_ranks import LocalRanks, create_shared_files
from engine_proc.rank_group import RankGroup
from engine_wire.channel import Listener
from engine_wire.client_messages import Notice
from engine_wire.config import HANG_TIMEOUT_S, EngineConfig
from engine_wire.launch import EngineLaunch, RankLaunch
from engine_wire.rank_messages import FromRank, ToRank
from engine_wire.reactor import Reactor
from engine_wire.resources import available_memory_bytes, usable_cores
from engine_wire.sharding import shards_of
from engine_wire.status import Backends

Notify = Callable[[Notice], None]


def create_group(reactor: Reactor, launch: EngineLaunch, notify: Notify) -> tuple[RankGroup, Backends]:
    config, spec = launch.config, launch.spec
    device = choose_device(config, reactor)
    available_bytes = available_memory_bytes()
    if device == "cpu":
        check_weights_fit(config, spec, available_bytes, widened=False)
        if config.gpu_memory_utilization != EngineConfig().gpu_memory_utilization:
            notify(Notice("--gpu-memory-utilization has no effect on CPU", is_warning=True))

    channel: Listener[ToRank, FromRank] = Listener(FromRank)
    num_threads = config.threads_per_rank or max(1, usable_cores() // config.tp)
    files = create_shared_files(config.tp)
    ranks = LocalRanks(
        reactor,
        RankLaunch(config, spec, device, num_threads, os.getpid(), channel.address, files, tuple(range(config.tp))),
        notify,
    )
    backends = ranks.prepare()
    if device == "cpu" and backends.kernels == "reference":
        check_weights_fit(config, spec, available_bytes, widened=True)
    notify(
        Notice(
            f"Loading {config.model} in {spec.dtype}: tp {config.tp} on {device}, {backends.kernels} kernels, "
            f"{backends.collectives} collectives, threads per rank: {num_threads}"
        )
    )
    return RankGroup(reactor, channel, ranks, config.hang_timeout or HANG_TIMEOUT_S[device]), backends


def load_model(group: RankGroup, launch: EngineLaunch, notify: Notify) -> CacheSize:
    config, spec = launch.config, launch.spec
    on_devices = [each.device_bytes_for_cache for each in group.start() if each.device_bytes_for_cache is not None]
    size = size_cache(config, spec, on_devices or available_memory_bytes())
    group.allocate_cache(size.num_blocks)

    num_tokens = size.num_blocks * config.block_size
    num_bytes = num_tokens * sum(shard.cache_bytes_per_token for shard in shards_of(spec, config.tp))
    notify(Notice(f"KV cache: {size.num_blocks:,} blocks, {num_tokens:,} tokens, up to {format_bytes(num_bytes)}"))
    if size.max_model_len < (wanted_len := config.max_model_len or spec.context_len):
        text = f"The KV cache limits a request to {size.max_model_len:,} tokens instead of {wanted_len:,}"
        notify(Notice(text, is_warning=True))
    return size
