"""A kernel that starts early must still wait for its input, which shows only in a chain."""

import torch


def replayed_chain(layer, x, rounds):
    """For new inputs each round: a compiled chain's CUDA graph, and the same with waits."""

    def chain(x, between=lambda: None):
        for _ in range(12):
            x = layer(x)
            between()
        return x

    compiled, graph = torch.compile(chain, fullgraph=True), torch.cuda.CUDAGraph()
    compiled(x)
    with torch.cuda.graph(graph):
        y = compiled(x)
    for _ in range(rounds):
        x.normal_()
        graph.replay()
        yield y, chain(x, torch.cuda.synchronize)
