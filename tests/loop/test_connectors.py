"""KV connectors move every visit's cache, and never hand one loop the caches of another."""

import pytest
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.v1.kv_cache_interface import KVCacheConfig

from tests.support import families, family_goldens, goldens, looped_llama, oracle
from tests.support import quantize as q
from tests.support.configs import engine_config
from tests.support.connectors import OFFLOADS, TAIL, round_trip
from tests.support.engine import run_engine
from tests.support.requests import BF16_LIMIT, assert_match, distances
from vllm_loop_plugin.loop.connectors import configure_connectors, loop_fingerprint

engine, full, smoke = pytest.mark.engine, pytest.mark.full, pytest.mark.smoke
# The same number of visits, and so caches of the same names and sizes.
PLAN, OTHER_PLAN = ({"start": start, "end": start + 2, "eval_count": 2} for start in (1, 3))


def connector(name, **extra):
    return {"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": extra}


def flag(fields):
    return {"kv_transfer_config": KVTransferConfig(**fields)}


def tiers(*secondary):
    store = {"spec_name": "TieringOffloadingSpec", "secondary_tiers": list(secondary)}
    return connector("OffloadingConnector", cpu_bytes_to_use=1 << 27, **store)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Its folder, and the model in transformers."""
    folder = tmp_path_factory.mktemp("llama")
    return folder, families.write_model("llama", folder)


def assert_restored(trip, expected):
    assert trip.loaded_tokens[1] == len(trip.request.prompt) - len(TAIL)
    assert_match(trip.restored, trip.computed)
    assert_match(trip.restored, expected)
    losses = {n: max(distances(lost, expected).values()) for n, lost in trip.without.items()}
    print("without one cache:", losses)
    assert min(losses.values()) > 3 * BF16_LIMIT


@engine
@smoke
def test_ouros_prefix_comes_back_from_the_offloading_connector(tmp_path):
    family_goldens.write_case("ouro", tmp_path)
    trip = run_engine(tmp_path, [], probe=round_trip, kv_offloading_size=0.25, **OFFLOADS).probed
    assert (trip.loaded_tokens[0], len(trip.without)) == (0, 6)
    model = "ouro", q.read_config(tmp_path), oracle.read_tensors(tmp_path)
    assert_restored(trip, looped_llama.answer(*model, [trip.request]))


@engine
@smoke
@full
def test_a_hybrids_prefix_comes_back_from_the_offloading_connector(tmp_path):
    goldens.write_case("release", tmp_path)
    trip = run_engine(tmp_path, [], probe=round_trip, kv_offloading_size=0.25, **OFFLOADS).probed
    assert (trip.loaded_tokens[0], len(trip.without)) == (0, 4)
    assert_restored(trip, oracle.answer(oracle.sensenova(tmp_path), [trip.request]))


@engine
@full
@pytest.mark.parametrize("store", ["fs-tier", pytest.param("example", marks=pytest.mark.cpu)])
def test_files_serve_a_later_engine_only_if_it_has_the_same_loop(store, llama, tmp_path):
    folder, model = llama
    fields = {
        "fs-tier": tiers({"type": "fs", "root_dir": str(tmp_path)}),
        "example": connector("ExampleConnector", shared_storage_path=str(tmp_path)),
    }[store]
    # The seed is that of the blocks' hashes, which are the files' names.
    args = flag(fields) | OFFLOADS | {"environment": {"PYTHONHASHSEED": "0"}}
    for plan, is_stored in ((PLAN, False), (OTHER_PLAN, False), (PLAN, True)):
        overrides = {"loop_settings": plan}
        trip = run_engine(folder, [], probe=round_trip, hf_overrides=overrides, **args).probed
        assert_restored(trip, oracle.answer(oracle.copy_out(model, plan), [trip.request]))
        assert (trip.loaded_tokens[0] > 0) == is_stored


@pytest.mark.parametrize("name", family_goldens.CASES)
def test_each_variant_of_a_family_has_a_fingerprint_of_its_own(name, tmp_path):
    family_goldens.write_case(name, tmp_path)
    variants = list(family_goldens.read_case(name)["variants"].values())
    variants += [{"init_values": {"std": 0.1}}] * (name in family_goldens.RAVENS)
    configs = (engine_config(tmp_path, hf_overrides=v, max_model_len=256) for v in variants * 2)
    assert len(set(map(loop_fingerprint, configs))) == len(variants)


def test_the_routers_settings_are_in_the_fingerprint(tmp_path):
    goldens.write_case("release", tmp_path)
    configs = (engine_config(tmp_path, hf_overrides=o) for o in ({}, {"mhc": {"iterations": 3}}))
    assert len(set(map(loop_fingerprint, configs))) == 2


def looped(llama, plan=PLAN, **args):
    return engine_config(llama[0], hf_overrides={"loop_settings": plan}, **args)


@pytest.mark.parametrize("name", ["NixlConnector", "NixlPullConnector", "NixlPushConnector"])
def test_nixl_shakes_hands_only_with_the_same_loop(name, llama, monkeypatch):
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl import connector as nixl
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import (
        compute_nixl_compatibility_hash,
    )

    def handshake(config):
        role = nixl.KVConnectorRole.WORKER
        return KVConnectorFactory.create_connector(config, role, no_caches).connector_worker

    def hash_only(config, *_):  # a real worker needs the NIXL library
        return compute_nixl_compatibility_hash(config, "FLASH_ATTN")

    for worker in ("NixlPullConnectorWorker", "NixlPushConnectorWorker"):
        monkeypatch.setattr(nixl, worker, hash_only)
    args, no_caches = flag(connector(name)), KVCacheConfig(0, [], [])
    configs = [looped(llama, plan, **args) for plan in (PLAN, PLAN, OTHER_PLAN)]
    first, same, other, unlooped = map(handshake, [*configs, engine_config(llama[0], **args)])
    assert first == same
    assert len({first, other, unlooped}) == 3


def test_nixls_transfer_mode_is_honoured(llama):
    with pytest.raises(ValueError, match="transfer_mode is 'psuh'"):
        looped(llama, **flag(connector("NixlConnector", transfer_mode="psuh")))
    config = looped(llama, **flag(connector("NixlConnector", transfer_mode="push")))
    chosen = KVConnectorFactory.get_connector_class(config.kv_transfer_config)
    assert issubclass(chosen, KVConnectorFactory.get_connector_class_by_name("NixlPushConnector"))


def test_nixl_is_refused_in_pipeline_stages(llama):
    config = looped(llama, **flag(connector("NixlConnector")))
    config.parallel_config.pipeline_parallel_size = 2
    with pytest.raises(ValueError, match=r"in pipeline stages.* Use --tensor-parallel-size"):
        configure_connectors(config)


def test_every_way_to_ask_for_files_keeps_loops_apart(llama):
    def class_of(fields):
        return KVConnectorFactory.get_connector_class(KVTransferConfig(**fields))

    files = tiers({"type": "fs", "root_dir": "caches"})
    direct = vars(looped(llama, **flag(files)).kv_transfer_config)
    only_extra = flag({"kv_connector_extra_config": files["kv_connector_extra_config"]})
    by_size = vars(looped(llama, kv_offloading_size=1, **only_extra).kv_transfer_config)
    multi = looped(llama, **flag(connector("MultiConnector", connectors=[files])))
    (nested,) = multi.kv_transfer_config.kv_connector_extra_config["connectors"]
    assert class_of(direct) is class_of(by_size) is class_of(nested) is not class_of(files)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (flag(connector("LMCacheConnectorV1")), "LMCacheConnectorV1 .* counts stored layers"),
        (flag(connector("MooncakeConnector")), "another loop's caches"),
        (flag(connector("HF3FSKVConnector")), "HF3FSKVConnector .* not known to move"),
        ({"kv_offloading_size": 1, "kv_offloading_backend": "lmcache"}, "-backend lmcache"),
        (flag(connector("MultiConnector", connectors=[connector("LMCacheMPConnector")])), "LMCa"),
        (flag(connector("NixlConnector") | {"kv_connector_module_path": "mine"}), "of mine"),
        (flag(connector("OffloadingConnector", spec_name="Mine")), "spec Mine"),
        (flag(tiers({"type": "kvcr"})), "tier kvcr"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_connectors_that_are_refused(args, message, llama):
    with pytest.raises(ValueError, match=f"{message}.* Use --kv-offloading-size"):
        looped(llama, **args)
