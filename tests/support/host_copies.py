"""Lets vLLM's offloading connector run on the CPU engine. Only its GPU copy kernel is replaced."""

from unittest import mock

from vllm.v1.kv_offload.base import TransferResult
from vllm.v1.kv_offload.cpu import gpu_worker, spec
from vllm.v1.worker.cpu_worker import CPUWorker


class _Copier:
    """Copies at once, and only those bytes of a block that the connector lists."""

    def __init__(self, gpu_tensors, cpu_tensors, layer_refs_per_group, gpu_to_cpu, **_):
        self.tensors = (gpu_tensors, cpu_tensors) if gpu_to_cpu else (cpu_tensors, gpu_tensors)
        self.groups, self.is_store, self.finished = layer_refs_per_group, gpu_to_cpu, []

    def transfer_async(self, job_id, source, target):
        sizes = (source if self.is_store else target).group_sizes
        groups = [refs for refs, size in zip(self.groups, sizes, strict=True) for _ in range(size)]
        for refs, read, written in zip(groups, source.block_ids, target.block_ids, strict=True):
            for ref in refs:
                old, new = (each[ref.tensor_idx][:, : ref.page_size_bytes] for each in self.tensors)
                new[written] = old[read]
        self.finished.append(TransferResult(job_id, success=True))
        return True

    def get_finished(self):
        finished, self.finished = self.finished, []
        return finished

    def wait(self, job_ids):
        pass

    def shutdown(self):
        pass


class CopyingWorker(CPUWorker):
    def init_device(self):
        gpu_worker.SingleDirectionOffloadingHandler = _Copier
        spec.current_platform = mock.Mock()  # which says yes to being a GPU
        super().init_device()
