"""The checks of KV connectors that need no engine, on this vLLM."""

import pytest

from tests.loop.test_connectors import (  # noqa: F401
    llama,
    looped,
    test_connectors_that_are_refused,
    test_every_way_to_ask_for_files_keeps_loops_apart,
    test_nixl_shakes_hands_only_with_the_same_loop,
    test_nixls_transfer_mode_is_honoured,
)


def test_hisparse_cannot_add_its_connector(llama):  # noqa: F811
    with pytest.raises(ValueError, match=r"hisparse_config .* Use --kv-offloading-size"):
        looped(llama, attention_config={"hisparse_config": {"auto_total_host_mem_gib": 1}})
